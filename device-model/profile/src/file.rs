//! A profile's file.

use vhca_format::{Document, FileError, Flaw, Format, spelling};

use crate::{Profile, keys::is_table};

/// The longest file.
pub const MAX_FILE_BYTES: usize = 1 << 20;
const FORMAT: Format = Format { name: "profile", version: 1, max_bytes: MAX_FILE_BYTES };

/// `plain` makes what a file without `base` begins from.
pub(crate) fn read(bytes: &[u8], plain: fn() -> Option<Profile>) -> Result<Profile, FileError> {
    FORMAT.read(bytes, |document| interpret(document, plain))
}

fn interpret(
    Document { text, top }: Document<'_>,
    plain: fn() -> Option<Profile>,
) -> Result<Profile, Flaw> {
    let mut top = top.into_inner();
    let base = top.remove("base");
    let profile = match &base {
        Some(base) => base.get_ref().as_str().and_then(Profile::named),
        None => plain(),
    };
    let mut profile = profile.ok_or_else(|| {
        (base.map(|base| base.span()), format!("`base` must be one of {}", Profile::names()))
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
        let rest = text.get(value.span().end..).unwrap_or_default().trim_start_matches([' ', '\t']);
        if rest.starts_with("# assumed") {
            profile.assume(&name);
        }
    }
    Ok(profile)
}
