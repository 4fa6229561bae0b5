//! The user names and passwords in the URLs of proxies and mirrors.

use std::ops::Range;

/// The variable that names a mirror. It is the only place where a mirror's password is kept.
pub(crate) const MIRROR_VARIABLE: &str = "VHCA_MIRROR";

/// A URL, with or without a scheme, that has credentials.
pub(crate) struct Login<'a> {
    /// The scheme, the host and the port.
    pub(crate) site: String,
    /// The user's name, still percent-encoded, as is the password.
    pub(crate) user: &'a str,
    pub(crate) password: &'a str,
}

impl<'a> Login<'a> {
    /// The login of the first URL in `text`, which may be a line of a sources.list.
    pub(crate) fn of(text: &'a str) -> Option<Self> {
        let place = first_place(text)?;
        let credentials = &text[place.start..place.end - 1];
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let scheme = text[..place.start].rsplit(ends_url).next()?;
        let host = text[place.end..].split(|c| c == '/' || ends_url(c)).next()?;
        Some(Self { site: format!("{scheme}{host}"), user, password })
    }
}

/// A mirror or a proxy as the user has named it, without its credentials.
pub(crate) fn strip(url: &str) -> String {
    let mut public = url.to_owned();
    public.replace_range(first_place(url).unwrap_or_default(), "");
    redact(&public)
}

/// Any text, without the credentials of the URLs in it.
pub(crate) fn redact(text: &str) -> String {
    let mut parts = text.split_inclusive("://");
    let first = parts.next();
    first.into_iter().chain(parts.map(|part| &part[length(part)..])).collect()
}

fn first_place(text: &str) -> Option<Range<usize>> {
    let start = text.find("://").map_or(0, |scheme| scheme + "://".len());
    Some(start..start + length(&text[start..])).filter(|place| !place.is_empty())
}

/// The length of the credentials, with their `@`, at the start of what follows a scheme.
fn length(rest: &str) -> usize {
    let url = rest.split(ends_url).next().unwrap_or_default();
    let authority = url.split('/').next().unwrap_or_default();
    // What stands in place of a port is the start of a password with a `/` that was not encoded.
    let is_cut = !authority.contains(['@', '['])
        && authority.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
    (if is_cut { url } else { authority }).rfind('@').map_or(0, |at| at + 1)
}

fn ends_url(c: char) -> bool {
    c.is_whitespace() || c == '"'
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_go_and_all_else_stays() {
        for (given, public) in [
            ("http://ann:p@ss@host:8/a@b", "http://host:8/a@b"),
            ("https://token@host", "https://host"),
            ("http://ann:p/ss@host/debian", "http://host/debian"),
            ("ann:pass@host:3128", "host:3128"),
            ("http://host:8/a@b", "http://host:8/a@b"),
            ("http://[::1]/a@b", "http://[::1]/a@b"),
            ("deb http://a:b@x s main\ndeb http://c:d@y s", "deb http://x s main\ndeb http://y s"),
        ] {
            assert_eq!(strip(given), public);
        }
        let setting = "Proxy \"http://ann:pass@host\"; // by ann@host";
        assert_eq!(redact(setting), "Proxy \"http://host\"; // by ann@host");
    }

    #[test]
    fn a_login_is_found_in_a_line() {
        let login = Login::of("deb [arch=amd64] http://ann:p:ss@host:8/debian suite").unwrap();
        assert_eq!((&*login.site, login.user, login.password), ("http://host:8", "ann", "p:ss"));
        assert!(Login::of("http://host/debian").is_none());
    }
}
