//! Other people's text, made safe to show.

/// One line of at most `limit` characters, with no control character that a log or a terminal would obey.
pub fn printable(text: &str, limit: usize) -> String {
    let mut shown = String::new();
    for (index, c) in text.trim().chars().enumerate() {
        if index == limit {
            // It is cut between words, unless that would lose much of it.
            let end = shown.rfind(' ').filter(|space| c != ' ' && *space > limit / 2);
            shown.truncate(end.unwrap_or(shown.len()));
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

/// "; did you mean `x`?" if a candidate is a few keystrokes from `word`, or is what `word` is short for.
pub fn suggestion<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let close = candidates.into_iter().map(|it| (strsim::osa_distance(word, it), it)).filter(|(distance, it)| {
        *distance <= (word.chars().count() / 3).max(1)
            || (word.len() > 3 && (it.starts_with(word) || it.ends_with(word)))
    });
    close.min().map(|(_, nearest)| format!("; did you mean `{nearest}`?")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_stay_text() {
        assert_eq!(printable("a\x1b[2J\nb\u{202e}", 80), "a\\u{1b}[2J\\nb\\u{202e}");
        assert_eq!(printable("ééééé", 3), "ééé...");
    }

    #[test]
    fn long_text_is_cut_between_words() {
        assert_eq!(
            [13, 14, 15].map(|limit| printable("the chain says drop", limit)),
            ["the chain...", "the chain says...", "the chain says..."]
        );
    }
}
