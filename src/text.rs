//! Other people's text, made safe to show.

/// One line of at most `limit` characters, with no control character that a log or a terminal would obey.
pub fn printable(text: &str, limit: usize) -> String {
    let mut shown = String::new();
    for (index, c) in text.trim().chars().enumerate() {
        if index == limit {
            return shown + "...";
        }
        let reorders_text = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders_text { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// The first dozen of a list, and how many more there are.
pub fn some_of(names: &[impl std::borrow::Borrow<str>]) -> String {
    let (shown, rest) = names.split_at(names.len().min(12));
    shown.join(", ") + &if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) }
}

/// "; did you mean `x`?" for the candidate nearest to a mistyped word.
pub fn suggestion<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let likeness = |candidate: &&str| (strsim::jaro_winkler(word, candidate) * 1000.0) as u32;
    candidates
        .into_iter()
        .max_by_key(likeness)
        .map(|nearest| format!("; did you mean `{nearest}`?"))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_stay_text() {
        assert_eq!(printable("a\x1b[2J\nb\u{202e}", 80), "a\\u{1b}[2J\\nb\\u{202e}");
        assert_eq!(printable("ééééé", 3), "ééé...");
    }
}
