//! The manual's commands, run as they are written, and its links.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::{
    cluster,
    host::{TOP, path_with_vhca, succeeded},
    slow, trial,
};

/// These pages have tests of their own.
const OWN_TESTS: [&str; 5] =
    ["applications.md", "getting-started.md", "recipes.md", "roots.md", "tutorial.md"];
/// A command with one of these needs a second terminal, or something that the reader brings. An import
/// would replace the set-up that the tests use.
const NEEDS_MORE: [&str; 8] = [
    "gdb",
    "--kernel",
    "--uplink",
    "--server",
    "--driver",
    "--import",
    "vhca serve",
    "vhca provider",
];

pub fn trials() -> Vec<Trial> {
    let has_commands = |page: &PathBuf| {
        !OWN_TESTS.iter().any(|own| page.ends_with(own)) && !commands(page).is_empty()
    };
    let pages = pages().into_iter().filter(has_commands).map(|page| {
        trial(format!("docs::{}", page.file_name().unwrap().display()), move || follow(&page))
    });
    crate::without_vm(vec![trial("docs::every_link_leads_somewhere", links)])
        .into_iter()
        .chain(slow(pages))
        .collect()
}

fn pages() -> Vec<PathBuf> {
    let manual = fs::read_dir(format!("{TOP}/Documentation")).unwrap();
    let mut pages: Vec<_> =
        manual.map(|entry| entry.unwrap().path()).filter(|path| path.is_file()).collect();
    pages.sort();
    pages.insert(0, format!("{TOP}/README.md").into());
    pages
}

/// The lines of a page's code that start vhca.
fn commands(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let mut is_fenced = false;
    let code = text.lines().filter(|line| {
        is_fenced ^= line.starts_with("```");
        is_fenced || line.starts_with("    ")
    });
    code.map(|line| line.trim().replace("scripts/vhca ", "vhca "))
        .filter(|line| line.starts_with("vhca ") || line.contains("&& vhca "))
        .filter(|line| !NEEDS_MORE.iter().any(|word| line.contains(word)))
        .collect()
}

fn follow(page: &Path) {
    cluster::shut_down();
    let folder = TempDir::with_prefix("the manual ").unwrap();
    let profiles = fs::read_to_string(format!("{TOP}/Documentation/profiles.md")).unwrap();
    let profile = profiles.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    fs::write(folder.path().join("weak.toml"), profile).unwrap();
    fs::write(folder.path().join("partitions"), "Default=0x7fff,ipoib: ALL=full;\n").unwrap();

    let mut script = String::from(
        "trap 'vhca down || true' EXIT; cp -r \"$VHCA_SOURCE/examples\" .; cp examples/project/transfer.c app.c
        vhca build -- gcc -o app app.c -libverbs\n",
    );
    script += &commands(page).join("\n");
    let mut bash = Command::new("timeout");
    bash.args(["30m", "bash", "-exc", &script])
        .current_dir(folder.path())
        .env("PATH", path_with_vhca());
    bash.env("VHCA_SOURCE", TOP).env("VHCA_CLUSTER", format!("docs-{}", std::process::id()));
    succeeded(bash.output().unwrap());
}

fn links() {
    for page in pages()
        .into_iter()
        .chain(["CHANGELOG.md", "CONTRIBUTING.md"].map(|it| Path::new(TOP).join(it)))
    {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_there = target.exists() && (heading.is_empty() || has_heading(&target, heading));
            assert!(is_there, "{} links to {link}", page.display());
        }
    }
}

fn has_heading(page: &Path, anchor: &str) -> bool {
    let text = fs::read_to_string(page).unwrap().to_lowercase();
    let headings = text.lines().filter_map(|line| line.strip_prefix('#')?.split_once(' '));
    headings
        .map(|(_, title)| {
            title.replace(' ', "-").replace(|c: char| c != '-' && !c.is_alphanumeric(), "")
        })
        .any(|title| title == anchor)
}
