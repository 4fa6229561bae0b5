//! The parts of a rule: `KEY` or `KEY=VALUE`, between commas.

use std::{fmt::Display, num::IntErrorKind, ops::RangeInclusive, time::Duration};

const ELSEWHERE: &str = "it is on another host";
/// The device's clock counts nanoseconds in 64 bits, which is 584 years.
const MAX_YEARS: u64 = 500;
const YEAR_SECONDS: u64 = 31_557_600;

/// What is wrong with a rule.
#[derive(Clone, Debug, thiserror::Error)]
#[error("`{part}`: {problem}")]
pub struct RuleError {
    part: String,
    problem: String,
}

impl RuleError {
    /// `part` is the piece of the rule that is to blame.
    pub fn new(part: impl Display, problem: impl Display) -> Self {
        Self { part: part.to_string(), problem: problem.to_string() }
    }

    /// `part` names what only another host can make fail.
    pub fn elsewhere(part: impl Display) -> Self {
        Self::new(part, ELSEWHERE)
    }

    /// Whether this came from [`RuleError::elsewhere`].
    pub fn is_elsewhere(&self) -> bool {
        self.problem == ELSEWHERE
    }

    /// Names one more thing that would have done.
    pub(crate) fn or(self, alternative: &str) -> Self {
        Self { problem: format!("{}, or {alternative}", self.problem), ..self }
    }
}

pub(crate) type Result<T> = std::result::Result<T, RuleError>;

#[derive(Clone, Copy)]
pub(crate) struct Word<'a> {
    text: &'a str,
    pub(crate) key: &'a str,
    value: Option<&'a str>,
}

/// The words after the action. Each is taken out as it is understood.
pub(crate) struct Options<'a> {
    left: Vec<Word<'a>>,
    asked: Vec<&'static str>,
}

/// The action, and the other words.
pub(crate) fn split(rule: &str) -> Result<(Word<'_>, Options<'_>)> {
    let mut rest = Some(rule);
    let texts = std::iter::from_fn(|| {
        let (text, tail) = first_word(rest?);
        rest = tail;
        Some(text.trim())
    });
    let mut words = texts.filter(|text| !text.is_empty()).map(|text| {
        let (key, value) =
            text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value.trim())));
        Word { text, key: key.trim(), value }
    });
    let action =
        words.next().ok_or_else(|| RuleError::new(rule, "a rule is needed, such as drop=2%"))?;
    Ok((action, Options { left: words.collect(), asked: Vec::new() }))
}

/// Splits `text` at its first comma that is not within a quoted value.
fn first_word(text: &str) -> (&str, Option<&str>) {
    let value = text.split_once('=').filter(|(key, _)| !key.contains(',')).map(|(_, value)| value);
    let after_quotes = value.and_then(|value| unquote(value.trim_start())).map(|(_, rest)| rest);
    let from = after_quotes.map_or(0, |rest| text.len() - rest.len());
    match text[from..].find(',') {
        Some(comma) => (&text[..from + comma], Some(&text[from + comma + 1..])),
        None => (text, None),
    }
}

/// Reads a value in double quotes that ends its word, and returns it with the text after it. As in
/// CSV, a quote within it is doubled.
fn unquote(text: &str) -> Option<(String, &str)> {
    let (mut value, mut rest) = (String::new(), text.strip_prefix('"')?);
    loop {
        let (piece, after) = rest.split_once('"')?;
        value += piece;
        let Some(more) = after.strip_prefix('"') else {
            let ends_word = matches!(after.trim_start().chars().next(), None | Some(','));
            return ends_word.then_some((value, after));
        };
        value.push('"');
        rest = more;
    }
}

impl<'a> Options<'a> {
    /// Reads the option `key`, if it is there.
    pub(crate) fn take<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(Word<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.asked.push(key);
        let found: Vec<_> = self.left.extract_if(.., |word| word.key == key).collect();
        match found[..] {
            [] => Ok(None),
            [word] => read(word).map(Some),
            [_, again, ..] => Err(again.wrong(format!("`{key}` is given twice"))),
        }
    }

    /// Fails if an option has not been taken.
    pub(crate) fn finish(self, action: &str) -> Result<()> {
        self.left.first().map_or(Ok(()), |word| {
            Err(word
                .wrong(format!("`{action}` has no such option; it has {}", self.asked.join(", "))))
        })
    }
}

impl<'a> Word<'a> {
    pub(crate) fn wrong(self, problem: impl Display) -> RuleError {
        RuleError::new(self.text, problem)
    }

    /// Reads the value, if there is one.
    pub(crate) fn optional<T>(self, read: impl FnOnce(Self) -> Result<T>) -> Result<Option<T>> {
        self.value.map(|_| read(self)).transpose()
    }

    /// The value as it is written, which is empty if there is none.
    pub(crate) fn text_value(self) -> &'a str {
        self.value.unwrap_or_default()
    }

    pub(crate) fn bare(self) -> Result<()> {
        self.value.map_or(Ok(()), |_| Err(self.wrong(format!("`{}` takes no value", self.key))))
    }

    pub(crate) fn name(self) -> Result<String> {
        let name = self.value.filter(|name| !name.is_empty());
        name.map(|name| unquote(name).map_or_else(|| name.into(), |(name, _)| name))
            .ok_or_else(|| self.wrong(format!("expected a name, as in {}=node1", self.key)))
    }

    /// A node, by its name or its number.
    pub(crate) fn node(self) -> Result<u8> {
        let name = self.text_value();
        let number = name.strip_prefix("node").unwrap_or(name).parse();
        number.map_err(|_| self.wrong(format!("expected a node, as in {}=node1", self.key)))
    }

    /// A number in decimal or, after `0x`, in hexadecimal.
    pub(crate) fn number(self, range: RangeInclusive<u64>) -> Result<u64> {
        let text = self.text_value();
        let number = text
            .strip_prefix("0x")
            .map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16));
        let is_too_large =
            number.as_ref().is_err_and(|error| *error.kind() == IntErrorKind::PosOverflow);
        number.ok().filter(|number| range.contains(number)).ok_or_else(|| {
            self.wrong(match range.into_inner() {
                (least, u64::MAX) if !is_too_large => {
                    format!("expected a whole number from {least}")
                }
                (least, most) => format!("expected a whole number from {least} to {most}"),
            })
        })
    }

    pub(crate) fn chance(self) -> Result<f64> {
        let percent =
            self.value.and_then(|text| text.strip_suffix('%')?.trim().parse::<f64>().ok());
        let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
        percent
            .map(|percent| percent / 100.0)
            .ok_or_else(|| self.wrong("expected a share from 0% to 100%, such as 2%"))
    }

    pub(crate) fn time(self) -> Result<Duration> {
        match humantime::parse_duration(self.text_value()) {
            Ok(time) if time.as_secs() <= MAX_YEARS * YEAR_SECONDS => Ok(time),
            Ok(_) => Err(self.wrong(format!("a time is at most {MAX_YEARS} years"))),
            Err(humantime::DurationError::NumberOverflow) => {
                Err(self
                    .wrong(format!("a time is whole nanoseconds, and at most {MAX_YEARS} years")))
            }
            Err(_) => Err(self.wrong("expected a time with its unit, such as 50us, 10ms or 2s")),
        }
    }

    /// One of `choices`, in any case, with or without `prefix`.
    pub(crate) fn one_of<T>(
        self,
        prefix: &str,
        choices: impl IntoIterator<Item = (&'static str, T)>,
    ) -> Result<T> {
        let wanted = self.text_value().to_ascii_uppercase();
        let wanted = wanted.strip_prefix(prefix).unwrap_or(&wanted);
        let mut names = Vec::new();
        for (name, choice) in choices {
            if name.eq_ignore_ascii_case(wanted) {
                return Ok(choice);
            }
            names.push(name);
        }
        Err(self.wrong(format!("expected one of {}", names.join(", "))))
    }
}
