//! This module redacts API keys from error messages that quote a file, in case someone has pasted
//! one into it.

/// A run of letters and digits must be this long to be taken for a key.
const MIN_KEY_CHARS: usize = 16;
/// These characters join the runs of one word, as in `sk-proj-...`.
const JOINERS: [char; 3] = ['_', '-', '+'];

/// Replaces each word that looks like an API key with the same number of asterisks.
///
/// Such a word contains a run of 16 or more letters and digits, with at least one of each.
pub fn mask_keys(text: &str) -> String {
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && !JOINERS.contains(&c);
    let mut masked = String::with_capacity(text.len());
    for piece in text.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator);
        if word.split(JOINERS).any(looks_random) {
            masked.extend(std::iter::repeat_n('*', word.len()));
        } else {
            masked.push_str(word);
        }
        masked.push_str(&piece[word.len()..]);
    }
    masked
}

fn looks_random(run: &str) -> bool {
    run.len() >= MIN_KEY_CHARS
        && run.contains(|c: char| c.is_ascii_digit())
        && run.contains(|c: char| c.is_ascii_alphabetic())
}
