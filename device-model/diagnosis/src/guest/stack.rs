//! The stacks that processes send, and making a guest's text safe to print.

use std::{fmt, sync::Arc};

use cpp_demangle::{DemangleOptions, Symbol};
use serde::{Deserialize, Serialize};

const MAX_FRAMES: usize = 32;
const MAX_TEXT_CHARS: usize = 1024;

/// The frames of a call, innermost first. It is empty if the process has sent none.
pub(crate) type Stack = Arc<[Frame]>;

/// A frame of a stack. The field names are those of `--check-json`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frame {
    /// The function, if the module has symbols.
    pub function: Option<String>,
    /// The source file, if the module has debug information.
    pub file: Option<String>,
    /// The line in that file.
    pub line: Option<u32>,
    /// The executable or the library.
    pub module: Option<String>,
    /// The address of the call, from the start of the module.
    pub offset: u64,
}

impl fmt::Display for Frame {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        let function = self.function.as_deref().unwrap_or("??");
        match (&self.file, self.line, &self.module) {
            (Some(file), Some(line), _) => write!(to, "{function} {file}:{line}"),
            (_, _, Some(module)) => write!(to, "{function} ({module}+{:#x})", self.offset),
            _ => write!(to, "{function}"),
        }
    }
}

/// Returns the frames that are neither in libibverbs nor its inline functions, innermost first.
pub(crate) fn program_frames(stack: &[Frame]) -> impl Iterator<Item = &Frame> {
    let has = |field: &Option<String>, part| field.as_ref().is_some_and(|text| text.contains(part));
    stack.iter().filter(move |frame| {
        !has(&frame.module, "/libibverbs.so")
            && !has(&frame.file, "infiniband/verbs.h")
            && !frame.function.as_ref().is_some_and(|name| name.starts_with("ibv_"))
    })
}

/// Reads the text of a `STACK` annotation.
pub(super) fn parse(text: &str) -> Stack {
    let frame = |line: &str| {
        let mut fields = line.split('\t');
        let mut next = || fields.next().filter(|field| !field.is_empty());
        Frame {
            function: next().map(|name| printable(&demangle(name).unwrap_or(name.into()))),
            file: next().map(printable),
            line: next().and_then(|line| line.parse().ok()),
            module: next().map(printable),
            offset: next().and_then(|offset| offset.parse().ok()).unwrap_or_default(),
        }
    };
    text.lines().take(MAX_FRAMES).map(frame).collect()
}

/// Returns a guest's text at a bounded length, with nothing that a terminal would act on.
pub fn printable(text: &str) -> String {
    let safe =
        |letter: char| if letter.is_control() { char::REPLACEMENT_CHARACTER } else { letter };
    text.chars().take(MAX_TEXT_CHARS).map(safe).collect()
}

fn demangle(name: &str) -> Option<String> {
    let symbol = Symbol::new(Some(name).filter(|name| name.starts_with("_Z"))?).ok()?;
    let mut text = Bounded(String::new());
    symbol.structured_demangle(&mut text, &DemangleOptions::new().no_params()).ok()?;
    Some(text.0)
}

/// A short mangled name can stand for one of exponential length.
struct Bounded(String);

impl fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_TEXT_CHARS { Err(fmt::Error) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_show_what_is_known_of_them() {
        let stack =
            parse("_ZN4ring4pushEi\t/r.cc\t7\t/a\t16\nmain\t\t\t/a\t32\n\t\t\t/a\t48\n\x1b[2J");
        let lines: Vec<_> = stack.iter().map(Frame::to_string).collect();
        assert_eq!(lines, ["ring::push /r.cc:7", "main (/a+0x20)", "?? (/a+0x30)", "\u{fffd}[2J"]);
    }
}
