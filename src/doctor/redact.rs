//! Takes secrets out of text that we only quote, such as kubectl's errors and a bad config value.

const MASK: &str = "***";
const SECRET_NAMES: [&str; 7] = ["token", "secret", "password", "passwd", "key", "credential", "signature"];

pub fn redact(text: &str) -> String {
    let mut previous = String::new();
    let words = text.split(' ').map(|word| {
        let announced = ["bearer", "basic"].contains(&previous.trim_start_matches(['"', '\'']))
            || previous.strip_suffix(':').is_some_and(|name| {
                ["token", "password", "secret"].iter().any(|it| name.trim_end_matches('"').ends_with(it))
            });
        previous = word.to_lowercase();
        if announced { MASK.into() } else { redact_word(word) }
    });
    words.collect::<Vec<_>>().join(" ")
}

fn redact_word(word: &str) -> String {
    let mut word = word.to_string();
    let start = word.find("://").map_or(0, |at| at + 3);
    if let Some(end) = word.rfind('@').filter(|end| *end > start && (start > 0 || word[..*end].contains(':'))) {
        word.replace_range(start..end, MASK);
    }
    let names_a_secret = |at: &usize| SECRET_NAMES.iter().any(|name| word[..*at].to_lowercase().contains(name));
    let query = word.find('?').filter(|_| start > 0);
    if let Some(at) = query.or_else(|| word.match_indices('=').map(|(at, _)| at).find(names_a_secret)) {
        word.replace_range(at + 1.., MASK);
    }
    // A long run of mixed letters and digits: a token in a path, or a part of a JWT.
    let shortest = if word.contains('/') { 20 } else { 32 };
    let runs = word.split_inclusive(|c: char| !c.is_ascii_alphanumeric()).map(|piece| {
        let run = piece.trim_end_matches(|c: char| !c.is_ascii_alphanumeric());
        let random = run.len() >= shortest
            && run.contains(|c: char| c.is_ascii_digit())
            && run.contains(|c: char| c.is_ascii_alphabetic());
        if random { format!("{MASK}{}", &piece[run.len()..]) } else { piece.into() }
    });
    runs.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_secrets() {
        for (text, masked) in [
            ("Get https://bob:p@ss@api:6443/x failed", "Get https://***@api:6443/x failed"),
            ("bob:hunter2@db:5432 is bad", "***@db:5432 is bad"),
            ("http://a/b?sig=1&c=2", "http://a/b?***"),
            ("with API_KEY=abc and Bearer xyz", "with API_KEY=*** and Bearer ***"),
            ("token: abc", "token: ***"),
            ("http://a/hook/9f8e7d6c5b4a39281706f5e4/x", "http://a/hook/***/x"),
        ] {
            assert_eq!(redact(text), masked);
        }
    }

    #[test]
    fn leaves_evidence_alone() {
        let text = "net.ipv4.ip_forward=0; KUBE-SVC-NPX46M4PTMTKRN6Y in getty@tty1.service, http://[::1]:80/healthz é";
        assert_eq!(redact(text), text);
    }
}
