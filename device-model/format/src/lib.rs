//! What the files that users write have in common: TOML in UTF-8, a limit, a version, and errors
//! that name their line.

#![forbid(unsafe_code)]

use std::ops::Range;

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

/// A kind of file.
pub struct Format {
    /// The format's name, such as "profile".
    pub name: &'static str,
    /// The version that is read.
    pub version: u32,
    /// The longest file, in whole MiB.
    pub max_bytes: usize,
}

/// A file of the right version.
pub struct Document<'a> {
    /// The file as the user wrote it.
    pub text: &'a str,
    /// The file's keys, all but `version`.
    pub top: Spanned<DeTable<'a>>,
}

/// A problem, with its place in the text.
pub type Flaw = (Option<Range<usize>>, String);

/// What is wrong with a file.
#[derive(Debug, thiserror::Error)]
#[error("{}{problem}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct FileError {
    line: Option<usize>,
    problem: String,
}

impl FileError {
    /// A problem that is on no one line.
    pub fn new(problem: String) -> Self {
        Self { line: None, problem }
    }

    /// A problem on this line, from 1.
    pub fn on_line(line: usize, problem: String) -> Self {
        Self { line: Some(line), problem }
    }
}

impl Format {
    /// Checks a file, and has `interpret` make sense of its keys.
    pub fn read<T>(
        &self,
        bytes: &[u8],
        interpret: impl FnOnce(Document<'_>) -> Result<T, Flaw>,
    ) -> Result<T, FileError> {
        self.open(self.text(bytes)?).and_then(interpret).map_err(|(place, problem)| FileError {
            line: place.map(|place| line_at(bytes, place.start)),
            problem,
        })
    }

    /// Checks a file's size and encoding.
    pub fn text<'a>(&self, bytes: &'a [u8]) -> Result<&'a str, FileError> {
        let Self { name, max_bytes, .. } = *self;
        if bytes.len() > max_bytes {
            return Err(FileError::new(format!("a {name} has at most {} MiB", max_bytes >> 20)));
        }
        str::from_utf8(bytes).map_err(|error| {
            let problem = "this is not UTF-8; save the file as that".into();
            FileError::on_line(line_at(bytes, error.valid_up_to()), problem)
        })
    }

    fn open<'a>(&self, text: &'a str) -> Result<Document<'a>, Flaw> {
        let version = self.version;
        let mut top = DeTable::parse(text).map_err(|error| syntax_flaw(text, error))?;
        // The version comes first, so that a later format is named as such, whatever else it has.
        let Some(value) = top.get_mut().remove("version") else {
            return Err((None, format!("the file must begin with `version = {version}`")));
        };
        let written = spelling(text, &value);
        if written != version.to_string() {
            let problem = format!("this vhca reads version {version}, not {written}");
            return Err((Some(value.span()), problem));
        }
        Ok(Document { text, top })
    }
}

/// Returns the line, from 1, that has the byte at `offset`.
pub fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

/// Describes what the TOML parser has found wrong.
pub fn toml_flaw(error: toml::de::Error) -> Flaw {
    (error.span(), error.message().to_owned())
}

/// Describes a syntax error, and names what pasting from a web page has left on the line, if that
/// is the cause.
fn syntax_flaw(text: &str, error: toml::de::Error) -> Flaw {
    let (place, problem) = toml_flaw(error);
    let before = place.as_ref().and_then(|place| text.get(..place.start)).unwrap_or_default();
    let line = text[before.rfind('\n').map_or(0, |end| end + 1)..].lines().next().unwrap_or("");
    let cause = match line {
        _ if line.contains('\u{a0}') => "this line has a no-break space; type a plain one",
        _ if line.starts_with("```") => "this line is a Markdown fence; delete it",
        _ => return (place, problem),
    };
    (place, cause.into())
}

/// An integer in decimal, and the start of anything else as it is written.
pub fn spelling(text: &str, value: &Spanned<DeValue<'_>>) -> String {
    let integer = value.get_ref().as_integer();
    match integer.and_then(|integer| i64::from_str_radix(integer.as_str(), integer.radix()).ok()) {
        Some(integer) => integer.to_string(),
        None => {
            let written = text.get(value.span()).unwrap_or_default();
            written.chars().take_while(|c| !c.is_control()).take(40).collect()
        }
    }
}
