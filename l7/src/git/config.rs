//! git's configuration file: reading it as git does, and changing some settings while the rest keeps its text.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

/// A setting's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// In lower case.
    pub section: String,
    /// What stands in quotes after the section.
    pub subsection: Option<Vec<u8>>,
    /// In lower case.
    pub name: String,
}

/// The values of each setting, in the file's order. One that is written without `=` is `None`.
pub type Settings = BTreeMap<Key, Vec<Option<Vec<u8>>>>;

/// One line of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The setting's name.
    pub key: Key,
    /// `None` if the line has no `=`, which git reads as true.
    pub value: Option<Vec<u8>>,
}

/// A file that git would accept.
pub struct Config<'a> {
    text: &'a [u8],
    sections: Vec<Section>,
}

struct Section {
    /// With an empty `name`.
    key: Key,
    header: Range<usize>,
    lines: Vec<(String, Option<Vec<u8>>, Range<usize>)>,
}

struct Cursor<'a> {
    text: &'a [u8],
    at: usize,
}

impl<'a> Config<'a> {
    /// `None` for what git refuses, and for a NUL, a lone CR or a setting outside any section, which it does not.
    pub fn parse(text: &'a [u8]) -> Option<Self> {
        let is_odd = |(at, byte): (usize, &u8)| *byte == 0 || (*byte == b'\r' && text.get(at + 1) != Some(&b'\n'));
        if text.iter().enumerate().any(is_odd) {
            return None;
        }
        let mut cursor = Cursor { text, at: if text.starts_with(b"\xef\xbb\xbf") { 3 } else { 0 } };
        let mut sections: Vec<Section> = Vec::new();
        while cursor.at < text.len() {
            let start = cursor.at;
            cursor.skip(is_blank);
            match cursor.peek() {
                b'[' => {
                    let key = cursor.header()?;
                    sections.push(Section { key, header: start..cursor.at, lines: Vec::new() });
                }
                b'\n' | b'#' | b';' => while cursor.take() != b'\n' {},
                first if first.is_ascii_alphabetic() => {
                    let name = cursor.word(b"-");
                    let value = cursor.value()?;
                    sections.last_mut()?.lines.push((name, value, start..cursor.at));
                }
                _ => return None,
            }
        }
        Some(Self { text, sections })
    }

    /// Everything that it sets.
    pub fn settings(&self) -> Settings {
        let mut settings = Settings::new();
        for Entry { key, value } in self.entries() {
            settings.entry(key).or_default().push(value);
        }
        settings
    }

    /// Its lines in the file's order, which decides what an included file overrides.
    pub fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for Section { key, lines, .. } in &self.sections {
            for (name, value, _) in lines {
                entries.push(Entry { key: Key { name: name.clone(), ..key.clone() }, value: value.clone() });
            }
        }
        entries
    }

    /// The text with these settings given these values, which may be none. What is new is written by us.
    pub fn with(&self, changes: &Settings) -> Vec<u8> {
        let mut additions: BTreeMap<Key, Vec<u8>> = BTreeMap::new();
        for (key, values) in changes.iter().filter(|(_, values)| !values.is_empty()) {
            let lines = additions.entry(Key { name: String::new(), ..key.clone() }).or_default();
            values.iter().for_each(|value| write_line(lines, &key.name, value.as_deref()));
        }
        let (mut out, mut copied) = (Vec::new(), 0);
        let mut leave_out = |out: &mut Vec<u8>, span: &Range<usize>| {
            out.extend(&self.text[std::mem::replace(&mut copied, span.end)..span.start]);
        };
        for Section { key, header, lines } in &self.sections {
            let changed = |name: &String| changes.contains_key(&Key { name: name.clone(), ..key.clone() });
            let added = additions.remove(key);
            if added.is_none() && !lines.is_empty() && lines.iter().all(|(name, ..)| changed(name)) {
                leave_out(
                    &mut out,
                    &(header.start..header.end + usize::from(self.text.get(header.end) == Some(&b'\n'))),
                );
            }
            for (.., span) in lines.iter().filter(|(name, ..)| changed(name)) {
                leave_out(&mut out, span);
            }
            if let Some(added) = added {
                let end = lines.last().map_or(header.end, |(.., span)| span.end);
                leave_out(&mut out, &(end..end));
                end_line(&mut out);
                out.extend(added);
            }
        }
        leave_out(&mut out, &(self.text.len()..self.text.len()));
        for (key, lines) in additions {
            end_line(&mut out);
            write_header(&mut out, &key);
            out.extend(lines);
        }
        out
    }
}

/// The text of a file that has these lines, in this order.
pub fn write(entries: &[Entry]) -> Vec<u8> {
    let mut out = Vec::new();
    let mut previous: Option<&Key> = None;
    for Entry { key, value } in entries {
        if previous.is_none_or(|it| it.section != key.section || it.subsection != key.subsection) {
            write_header(&mut out, key);
        }
        write_line(&mut out, &key.name, value.as_deref());
        previous = Some(key);
    }
    out
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.subsection {
            Some(middle) => write!(f, "{}.{}.{}", self.section, String::from_utf8_lossy(middle), self.name),
            None => write!(f, "{}.{}", self.section, self.name),
        }
    }
}

impl Cursor<'_> {
    /// CRLF and the end of the text read as LF.
    fn peek(&self) -> u8 {
        self.text.get(self.at).copied().filter(|byte| *byte != b'\r').unwrap_or(b'\n')
    }

    fn take(&mut self) -> u8 {
        let byte = self.peek();
        self.at += self.text.get(self.at).map_or(0, |first| 1 + usize::from(*first == b'\r'));
        byte
    }

    fn skip(&mut self, wanted: impl Fn(u8) -> bool) {
        while wanted(self.peek()) {
            self.at += 1;
        }
    }

    fn word(&mut self, more: &[u8]) -> String {
        let start = self.at;
        self.skip(|byte| byte.is_ascii_alphanumeric() || more.contains(&byte));
        String::from_utf8_lossy(&self.text[start..self.at]).to_ascii_lowercase()
    }

    fn header(&mut self) -> Option<Key> {
        self.take();
        let word = self.word(b"-.");
        // `[a.b]` is the old way to write `[a "b"]`.
        let (section, mut subsection) = match word.split_once('.') {
            Some((section, rest)) => (section, Some(rest.as_bytes().to_vec())),
            None => (word.as_str(), None),
        };
        if is_blank(self.peek()) && subsection.is_none() {
            self.skip(is_blank);
            (self.take() == b'"').then_some(())?;
            let name = subsection.insert(Vec::new());
            loop {
                let byte = match self.take() {
                    b'"' => break,
                    b'\\' => self.take(),
                    byte => byte,
                };
                name.push(Some(byte).filter(|byte| *byte != b'\n')?);
            }
        }
        let key = Key { section: section.into(), subsection, name: String::new() };
        (self.take() == b']' && !section.is_empty()).then_some(key)
    }

    /// What follows a name, to the end of its line.
    fn value(&mut self) -> Option<Option<Vec<u8>>> {
        self.skip(is_blank);
        match self.take() {
            b'\n' => return Some(None),
            b'=' => {}
            _ => return None,
        }
        let (mut value, mut trimmed, mut quoted) = (Vec::new(), 0, false);
        loop {
            match self.take() {
                b'\n' if quoted => return None,
                b'\n' => break,
                b'#' | b';' if !quoted => self.skip(|byte| byte != b'\n'),
                byte if is_blank(byte) && !quoted => value.extend((!value.is_empty()).then_some(byte)),
                byte => {
                    match byte {
                        b'"' => quoted = !quoted,
                        b'\\' => match self.take() {
                            // At the end of the text, this would swallow whatever line is added.
                            b'\n' if self.at == self.text.len() => return None,
                            b'\n' => {}
                            b'n' => value.push(b'\n'),
                            b't' => value.push(b'\t'),
                            b'b' => value.push(8),
                            same @ (b'\\' | b'"') => value.push(same),
                            _ => return None,
                        },
                        _ => value.push(byte),
                    }
                    trimmed = value.len();
                }
            }
        }
        value.truncate(trimmed);
        Some(Some(value))
    }
}

fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

fn end_line(out: &mut Vec<u8>) {
    if out.last().is_some_and(|last| *last != b'\n') {
        out.push(b'\n');
    }
}

fn write_header(out: &mut Vec<u8>, key: &Key) {
    let subsection = key.subsection.as_ref().map(|name| [&b" \""[..], &escaped(name, false), b"\""].concat());
    out.extend([b"[", key.section.as_bytes(), &subsection.unwrap_or_default(), b"]\n"].concat());
}

fn write_line(out: &mut Vec<u8>, name: &str, value: Option<&[u8]>) {
    out.extend([b"\t", name.as_bytes()].concat());
    if let Some(value) = value {
        let is_plain = value.iter().all(|byte| byte.is_ascii_graphic() && !b"#;".contains(byte));
        let quote: &[u8] = if is_plain { b"" } else { b"\"" };
        out.extend([b" = ", quote, &escaped(value, true), quote].concat());
    }
    out.push(b'\n');
}

fn escaped(text: &[u8], is_value: bool) -> Vec<u8> {
    let mut out = Vec::new();
    for &byte in text {
        match byte {
            b'"' | b'\\' => out.extend([b'\\', byte]),
            b'\n' if is_value => out.extend(b"\\n"),
            _ => out.push(byte),
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    /// One line for each value, sorted, as git itself reads the text.
    fn by_git(text: &[u8]) -> Option<Vec<String>> {
        let mut command = Command::new("git");
        command.args(["config", "-z", "--list", "--file", "-"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut git = command.stderr(Stdio::null()).spawn().unwrap();
        git.stdin.take().unwrap().write_all(text).unwrap();
        let listed = Some(git.wait_with_output().unwrap()).filter(|done| done.status.success())?.stdout;
        let mut lines: Vec<_> = String::from_utf8_lossy(&listed).split_terminator('\0').map(String::from).collect();
        lines.sort();
        Some(lines)
    }

    fn by_us(text: &[u8]) -> Option<Vec<String>> {
        let mut lines = Vec::new();
        for (key, values) in Config::parse(text)?.settings() {
            let shown = |value: Vec<u8>| format!("{key}\n{}", String::from_utf8_lossy(&value));
            lines.extend(values.into_iter().map(|value| value.map_or_else(|| key.to_string(), shown)));
        }
        lines.sort();
        Some(lines)
    }

    #[test]
    fn a_file_is_read_as_git_reads_it() {
        for text in [
            "[Core]\r\n\tBare\r\n a = \" b \" c ; d\r\n",
            "[a] b = 1 # [c]\n[a \"x\\\"]\\y\"] [d.E]f=\\\n g\\n\\\\\n",
            "[a]\n# b = 1 \\\nc = 2\nc =\nd = x ; \\\ne = \"#\"",
            "[a]\nb = \"c\n[d]\ne\"",
            "[a]\nb = \\x",
            "[a]\nb c",
            "[a \"b\" ]\nc",
            "[a]\n1 = 2",
        ] {
            assert_eq!(by_us(text.as_bytes()), by_git(text.as_bytes()), "{text}");
            if let Some(config) = Config::parse(text.as_bytes()) {
                assert_eq!(by_git(&write(&config.entries())), by_git(text.as_bytes()), "{text}");
            }
        }
    }

    #[test]
    fn a_change_leaves_the_rest_of_the_text_alone() {
        let settings = |text: &str| Config::parse(text.as_bytes()).unwrap().settings();
        let mut changes = settings("[core]\nb = \"x\\n[evil] #\"\n[remote \"o\\\"\"]\nurl = u\nurl = v\n");
        changes.extend(settings("[branch \"old\"]\nremote").into_keys().map(|key| (key, Vec::new())));
        let before = "# mine\n[core]\n  a = 1 ; why\n  b = 2\n[branch \"old\"]\n\tremote = o\n[z]\ny";
        let after = String::from_utf8(Config::parse(before.as_bytes()).unwrap().with(&changes)).unwrap();
        let expected =
            "# mine\n[core]\n  a = 1 ; why\n\tb = \"x\\n[evil] #\"\n[z]\ny\n[remote \"o\\\"\"]\n\turl = u\n\turl = v\n";
        assert_eq!(after, expected);
        assert_eq!(by_us(after.as_bytes()), by_git(after.as_bytes()));
    }
}
