//! The parts of a rule: `KEY` or `KEY=VALUE`, between commas.

use std::{fmt::Display, ops::RangeInclusive, time::Duration};

const ELSEWHERE: &str = "it is on another host";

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
    let mut words = rule.split(',').map(str::trim).filter(|text| !text.is_empty()).map(|text| {
        let (key, value) =
            text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value.trim())));
        Word { text, key: key.trim(), value }
    });
    let action =
        words.next().ok_or_else(|| RuleError::new(rule, "a rule is needed, such as drop=2%"))?;
    Ok((action, Options { left: words.collect(), asked: Vec::new() }))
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

    pub(crate) fn bare(self) -> Result<()> {
        self.value.map_or(Ok(()), |_| Err(self.wrong(format!("`{}` takes no value", self.key))))
    }

    pub(crate) fn name(self) -> Result<String> {
        let name = self.value.filter(|name| !name.is_empty());
        name.map(Into::into)
            .ok_or_else(|| self.wrong(format!("expected a name, as in {}=node1", self.key)))
    }

    /// A number in decimal or, after `0x`, in hexadecimal.
    pub(crate) fn number(self, range: RangeInclusive<u64>) -> Result<u64> {
        let text = self.value.unwrap_or_default();
        let number = text
            .strip_prefix("0x")
            .map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16));
        number.ok().filter(|number| range.contains(number)).ok_or_else(|| {
            self.wrong(match range.into_inner() {
                (least, u64::MAX) => format!("expected a whole number from {least}"),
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
        humantime::parse_duration(self.value.unwrap_or_default())
            .map_err(|_| self.wrong("expected a time with its unit, such as 50us, 10ms or 2s"))
    }

    /// One of `choices`, in any case, with or without `prefix`.
    pub(crate) fn one_of<T>(
        self,
        prefix: &str,
        choices: impl IntoIterator<Item = (&'static str, T)>,
    ) -> Result<T> {
        let wanted = self.value.unwrap_or_default().to_ascii_uppercase();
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
