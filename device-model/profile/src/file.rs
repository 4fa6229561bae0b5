//! A profile's file.

use std::ops::Range;

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use crate::{Profile, keys::is_table};

/// The longest file.
pub const MAX_FILE_BYTES: usize = 1 << 20;
const VERSION: &str = "1";

/// What is wrong with a profile.
#[derive(Debug, thiserror::Error)]
#[error("{}{problem}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct ProfileError {
    line: Option<usize>,
    problem: String,
}

/// A problem, with its place in the text.
type Flaw = (Option<Range<usize>>, String);

/// `plain` makes what a file without `base` begins from.
pub(crate) fn read(bytes: &[u8], plain: fn() -> Option<Profile>) -> Result<Profile, ProfileError> {
    let line = |at: usize| 1 + bytes.iter().take(at).filter(|&&byte| byte == b'\n').count();
    let locate = |(place, problem): Flaw| ProfileError {
        line: place.map(|place| line(place.start)),
        problem,
    };
    decode(bytes).and_then(|text| interpret(text, plain)).map_err(locate)
}

fn decode(bytes: &[u8]) -> Result<&str, Flaw> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err((None, format!("a profile has at most {} MiB", MAX_FILE_BYTES >> 20)));
    }
    str::from_utf8(bytes).map_err(|error| {
        (Some(error.valid_up_to()..bytes.len()), "this is not UTF-8; save the file as that".into())
    })
}

fn interpret(text: &str, plain: fn() -> Option<Profile>) -> Result<Profile, Flaw> {
    let top = DeTable::parse(text).map_err(|error| (error.span(), error.message().to_owned()))?;
    let mut top = top.into_inner();
    // The version comes first, so that a later format is named as such, whatever else it has.
    let Some(version) = top.remove("version") else {
        return Err((None, format!("the file must begin with `version = {VERSION}`")));
    };
    let written = spelling(text, &version);
    if written != VERSION {
        return Err((
            Some(version.span()),
            format!("this vhca reads version {VERSION}, not {written}"),
        ));
    }
    let base = top.remove("base");
    let profile = match &base {
        Some(base) => base.get_ref().as_str().and_then(Profile::named),
        None => plain(),
    };
    let mut profile = profile.ok_or_else(|| {
        (base.map(|base| base.span()), r#"`base` must be "default", "cx3" or "cib""#.to_owned())
    })?;

    let mut entries = Vec::new();
    for (name, value) in &top {
        match value.get_ref().as_table().filter(|_| is_table(name.get_ref())) {
            Some(table) => entries.extend(table.iter().map(|(key, value)| {
                (key.span(), format!("{}.{}", name.get_ref(), key.get_ref()), value)
            })),
            None => entries.push((name.span(), name.get_ref().to_string(), value)),
        }
    }
    entries.sort_by_key(|entry| entry.0.start);
    for (place, name, value) in entries {
        profile.set(&name, &spelling(text, value)).map_err(|problem| (Some(place), problem))?;
    }
    Ok(profile)
}

/// An integer in decimal, and the start of anything else as it is written.
fn spelling(text: &str, value: &Spanned<DeValue<'_>>) -> String {
    let integer = value.get_ref().as_integer();
    match integer.and_then(|integer| i64::from_str_radix(integer.as_str(), integer.radix()).ok()) {
        Some(integer) => integer.to_string(),
        None => {
            let written = text.get(value.span()).unwrap_or_default();
            written.chars().take_while(|c| !c.is_control()).take(40).collect()
        }
    }
}
