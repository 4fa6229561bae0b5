//! Puts the guest's sources and data into the binary, so that it runs outside a checkout.

use std::{
    env,
    fmt::Write,
    fs, io,
    path::{Path, PathBuf},
};

const FOLDERS: [&str; 5] = ["LICENSES", "abi/src", "driver", "qemu-config", "userspace-lib"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let top = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("..").canonicalize()?;
    let mut files = Vec::new();
    for folder in FOLDERS {
        println!("cargo::rerun-if-changed=../{folder}");
        collect(&top.join(folder), &mut files)?;
    }
    files.sort();
    let mut list = String::from("&[");
    for file in &files {
        write!(list, "({:?}, include_bytes!({file:?})),", file.strip_prefix(&top)?)?;
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("assets.rs"), list + "]")?)
}

fn collect(folder: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        // Editors keep their locks and swap files under names with a dot.
        if entry.file_name().as_encoded_bytes().starts_with(b".") {
            continue;
        }
        if entry.file_type()?.is_dir() {
            collect(&entry.path(), files)?;
        } else {
            files.push(entry.path());
        }
    }
    Ok(())
}
