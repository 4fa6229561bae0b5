//! A mirror that moves on. Its indexes are edited copies of the real one's, under a key of its own.

use std::{
    collections::HashMap,
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::Path,
    process::{Command, Output},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::{
    archive::Machine,
    host::{
        Stopping, assert_failed, cache, eventually, install, processes_with, succeeded, text, vhca,
    },
    slow, trials,
};

const PAST: &str = "Sat, 01 Jan 2022 00:00:00 UTC";
const FUTURE: &str = "Thu, 01 Jan 2099 00:00:00 UTC";
const BINARIES: &str = "main/binary-amd64/Packages";

pub fn trials() -> Vec<Trial> {
    slow(trials!("mirror": the_old_set_up_outlasts_the_mirror_and_every_update_that_fails))
        .collect()
}

/// Serves the indexes that it has been given, and sends apt to the real mirror for the packages.
struct Mirror {
    url: String,
    files: Arc<Mutex<HashMap<String, Vec<u8>>>>,
    /// This folder has the signing key, and the files that are being signed.
    folder: TempDir,
    /// Tells each edition from the last, since apt refuses an older Release file.
    edition: u32,
}

impl Mirror {
    fn start() -> Self {
        install("sqop");
        let named = fs::read_to_string(cache().join("apt/mirror")).unwrap() + " ";
        let sources =
            named + &fs::read_to_string(cache().join("root/etc/apt/sources.list")).unwrap();
        let real = sources.split(' ').find(|word| word.contains("://")).unwrap().to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let mirror =
            Self { url, files: Arc::default(), folder: TempDir::new().unwrap(), edition: 0 };
        let files = Arc::clone(&mirror.files);
        thread::spawn(move || {
            for mut client in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&client).lines().map_while(Result::ok);
                let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let Some(path) = request.first().and_then(|line| line.split(' ').nth(1)) else {
                    continue;
                };
                let (status, body) = match (files.lock().unwrap().get(path), path.find("/pool/")) {
                    (Some(body), _) => ("200 OK".into(), body.clone()),
                    (None, Some(pool)) => {
                        (format!("302 Found\r\nLocation: {real}{}", &path[pool..]), Vec::new())
                    }
                    (None, None) => ("404 Not Found".into(), Vec::new()),
                };
                let head = format!(
                    "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                    body.len()
                );
                client.write_all(&[head.as_bytes(), &body].concat()).ok();
            }
        });
        mirror.sh("sqop generate-key test >key; sqop extract-cert --no-armor <key >keyring");
        fs::write(mirror.folder.path().join("apt.conf"), "Dir::Etc::Parts \"/none\";").unwrap();
        mirror
    }

    fn sh(&self, script: &str) -> String {
        succeeded(vhca(self.folder.path(), "build -- sh -ec").arg(script).output().unwrap())
    }

    /// Publishes both suites below `top`, with each package's record passed through `edit`.
    fn publish(&mut self, top: &str, valid_until: &str, edit: impl Fn(&str) -> String) {
        self.edition += 1;
        for (suite, indexes) in
            [("trixie", &[BINARIES, "main/source/Sources"][..]), ("trixie-backports", &[BINARIES])]
        {
            let automatic = if suite == "trixie" { "no" } else { "yes\nButAutomaticUpgrades: yes" };
            let mut release = format!(
                "Suite: {suite}\nCodename: {suite}\nDate: Fri, 01 Jan 2021 00:{:02}:00 UTC\nValid-Until: {valid_until}\n\
                 NotAutomatic: {automatic}\nArchitectures: amd64\nComponents: main\nSHA256:\n",
                self.edition
            );
            for index in indexes {
                let records = real_index(suite, index);
                let records: String = records.split_inclusive("\n\n").map(&edit).collect();
                fs::write(self.folder.path().join("index"), &records).unwrap();
                release +=
                    &format!(" {} {} {index}\n", &self.sh("sha256sum index")[..64], records.len());
                self.add(&format!("{top}/dists/{suite}/{index}"), records.into());
            }
            fs::write(self.folder.path().join("release"), release).unwrap();
            let signed = self.sh("sqop inline-sign --as=clearsigned key <release");
            self.add(&format!("{top}/dists/{suite}/InRelease"), signed.into());
        }
    }

    /// Publishes a newer version of `package`, whose `program` only fails.
    fn publish_broken(&mut self, package: &str, program: &str) {
        let control = format!(
            "Package: {package}\nVersion: 99\nArchitecture: amd64\nMaintainer: x\nDescription: x\n"
        );
        let sum = self.sh(&format!(
            "rm -rf p; mkdir -p p/DEBIAN p$(dirname {program}); printf '{control}' >p/DEBIAN/control
            printf '#!/bin/sh\\nexit 1\\n' >p{program}; chmod -R 755 p
            dpkg-deb --root-owner-group --build p p.deb >&2; sha256sum p.deb"
        ));
        let deb = fs::read(self.folder.path().join("p.deb")).unwrap();
        let record = format!(
            "{control}Filename: {package}.deb\nSize: {}\nSHA256: {}\n\n",
            deb.len(),
            &sum[..64]
        );
        self.add(&format!("/live/{package}.deb"), deb);
        let is_replaced = |old: &str| {
            old.starts_with(&format!("Package: {package}\n")) && old.contains("\nFilename: ")
        };
        self.publish(
            "/live",
            FUTURE,
            |old| if is_replaced(old) { record.clone() } else { old.into() },
        );
    }

    fn add(&self, path: &str, body: Vec<u8>) {
        self.files.lock().unwrap().insert(path.into(), body);
    }

    /// vhca on `machine` with this mirror, and without the host's settings for apt.
    fn vhca(&self, machine: &Machine, words: &str) -> Command {
        let mut command = machine.vhca(words);
        command.env("VHCA_MIRROR", format!("{}/live", self.url)).env("no_proxy", "127.0.0.1");
        command.env("VHCA_SNAPSHOTS", format!("{}/snapshots/@SNAPSHOTID@", self.url));
        command.env("VHCA_KEYRING", self.folder.path().join("keyring"));
        command.env("APT_CONFIG", self.folder.path().join("apt.conf"));
        command
    }
}

fn real_index(suite: &str, index: &str) -> String {
    let ending = format!("_dists_{suite}_{}", index.replace('/', "_"));
    let mut lists = fs::read_dir(cache().join("apt/lists")).unwrap().map(|it| it.unwrap().path());
    fs::read_to_string(lists.find(|path| path.to_str().unwrap().ends_with(&ending)).unwrap())
        .unwrap()
}

/// An edit that offers the same files in place of `version` as if they were a later one.
fn renumber(version: &str) -> impl Fn(&str) -> String {
    move |record| {
        let is_binary = record.contains("\nFilename: ");
        let edit = |line: &str| match is_binary && !line.starts_with("Filename: ") {
            true => line.replace(version, &format!("{version}.1")),
            false => line.into(),
        };
        record.split_inclusive('\n').map(edit).collect()
    }
}

/// One of the versions that the set-up in `cache` has.
fn version(cache: &Path, name: &str) -> String {
    let stamp = fs::read_to_string(cache.join("stamps/packages")).unwrap();
    let value = stamp.lines().find_map(|line| line.strip_prefix(&format!("{name} = ")));
    value.unwrap().trim_matches('"').into()
}

/// Kills `command` a little while after it has said `sign`.
fn kill_at(machine: &Machine, mut command: Command, sign: &str) {
    let mut child = Stopping(command.spawn().unwrap());
    let mut said = String::new();
    let mut stderr = BufReader::new(child.0.stderr.take().unwrap());
    while !said.contains(sign) {
        assert_ne!(stderr.read_line(&mut said).unwrap(), 0, "no `{sign}` in {said}");
    }
    thread::sleep(Duration::from_millis(300));
    drop(child);
    let cache = machine.cache();
    eventually("its processes are gone", || processes_with(cache.to_str().unwrap()).is_empty());
}

fn the_old_set_up_outlasts_the_mirror_and_every_update_that_fails() {
    let machine = Machine::with_import(&[]);
    let mut mirror = Mirror::start();
    let [linux, rdma_core, snapshot] =
        ["linux", "rdma-core", "snapshot"].map(|name| version(&machine.cache(), name));
    let stamp = machine.cache().join("stamps/packages");
    let old = fs::read_to_string(&stamp).unwrap();
    let assert_old_boots = |what: &str| {
        assert_eq!(fs::read_to_string(&stamp).unwrap(), old, "after {what}");
        machine.assert_boots();
    };
    let call =
        |mirror: &Mirror, words| -> Output { mirror.vhca(&machine, words).output().unwrap() };

    mirror.publish("/live", PAST, str::to_owned);
    for words in ["setup --with sl", "setup --update"] {
        assert_failed(call(&mirror, words), 125, &["is expired"]);
    }
    assert_old_boots("an expired Release file");

    let is_kernel = |record: &str| record.starts_with("Package: linux-");
    mirror.publish("/live", FUTURE, |record| if is_kernel(record) { "" } else { record }.into());
    assert_failed(call(&mirror, "setup --with mpii"), 125, &["--with mpii: Debian has no such"]);
    assert_failed(call(&mirror, "setup --update"), 125, &["has no complete kernel"]);
    assert_failed(
        call(&mirror, "setup --with driver"),
        125,
        &["neither the mirror nor the snapshot"],
    );
    kill_at(&machine, mirror.vhca(&machine, "setup --with sl"), "installing sl");
    assert_old_boots("the kernel has left");
    mirror.publish(&format!("/snapshots/{snapshot}"), PAST, str::to_owned);
    succeeded(call(&mirror, "setup --with sl,driver"));
    mirror.files.lock().unwrap().clear();

    // A vhca with other pins finds the stamp out of date. Its kernel is now nowhere.
    mirror.publish("/live", FUTURE, renumber(&linux));
    let fresh = Machine::with_import(&[]);
    fs::remove_file(fresh.cache().join("stamps/packages")).unwrap();
    let mut setup = mirror.vhca(&fresh, "setup");
    setup.env("VHCA_SNAPSHOTS", format!("{}/none", mirror.url));
    fs::remove_dir_all(fresh.cache().join("root/var/lib/dpkg/info")).unwrap();
    fs::write(fresh.cache().join("root/var/lib/dpkg/status"), "").unwrap();
    kill_at(&fresh, setup, "taking the newest packages");

    for step in ["installing QEMU", "[3/9]", "[5/9]", "[6/9]", "[7/9]"] {
        kill_at(&machine, mirror.vhca(&machine, "setup --update"), step);
        assert_old_boots(step);
    }
    mirror.publish_broken("bindgen", "/usr/bin/bindgen");
    assert_failed(
        call(&mirror, "setup --update"),
        125,
        &["the update is undone", "building the driver failed"],
    );
    mirror.publish_broken("opensm", "/usr/sbin/opensm");
    assert_failed(
        call(&mirror, "setup --update"),
        125,
        &["the update is undone", "failed to boot"],
    );
    assert_old_boots("updates that do not build or boot");

    mirror.publish("/live", FUTURE, renumber(&rdma_core));
    for step in ["[4/9]", "[8/9]", "booting a node"] {
        kill_at(&machine, mirror.vhca(&machine, "setup --update"), step);
        assert_old_boots(step);
    }
    // The scripts of this package replace the file that has the certificates.
    let certificates = mirror.sh("dpkg-query --show --showformat='${Version}' ca-certificates");
    let rdma = renumber(&rdma_core);
    let certificates = renumber(&certificates);
    let is_certificates = |record: &str| record.starts_with("Package: ca-certificates\n");
    mirror.publish(
        "/live",
        FUTURE,
        |it| if is_certificates(it) { certificates(it) } else { rdma(it) },
    );
    let output = call(&mirror, "setup --update");
    assert!(text(&output.stderr).contains("updated to these versions"), "{output:?}");
    assert_eq!(version(&machine.cache(), "rdma-core"), format!("{rdma_core}.1"));
    assert!(machine.cache().join("root/usr/games/sl").exists());
    machine.assert_boots();
}
