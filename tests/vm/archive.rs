//! A set-up that is exported here, and imported where there is no network, privilege or namespace.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
    thread,
};

use libtest_mimic::Trial;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::{
    command_line::first_line,
    host::{
        Stopping, assert_failed, cache, descendants, eventually, signal, succeeded, text, vhca,
        within,
    },
    slow, trials,
};

/// The archive of the set-up that the tests use.
pub static ARCHIVE: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    succeeded(vhca(folder, "setup --export setup.tar.zst").output().unwrap());
    folder.join("setup.tar.zst")
});

/// A user with no account, no subordinate ids and no route.
const STRANGER: [&str; 4] = ["unshare", "--net", "--map-user=4242", "--map-group=4242"];
/// What leaves that user no capability and no further namespace, as in a container.
const CONTAINER: [&str; 5] = [
    "--keep-caps",
    "sh",
    "-ec",
    r#"echo 0 >/proc/sys/user/max_user_namespaces
    exec setpriv --no-new-privs --inh-caps=-all --ambient-caps=-all --bounding-set=-all "$@""#,
    "sh",
];

pub fn trials() -> Vec<Trial> {
    let usual = trials!("archive": a_container_runs_guests_that_reach_only_what_is_shared);
    let rare = trials!("archive":
        it_has_no_secret_no_path_of_the_machine_and_no_tools,
        a_stranger_with_no_network_runs_the_demo,
        a_container_runs_the_demo_builds_and_leaves_nothing_behind,
        a_bad_archive_is_named_and_costs_no_set_up,
    );
    usual.into_iter().chain(slow(rare)).collect()
}

/// A machine with a cache of its own, which is empty at first.
pub struct Machine {
    pub folder: TempDir,
    cache: PathBuf,
    wrapper: Vec<&'static str>,
}

impl Machine {
    pub fn new(wrapper: &[&[&'static str]]) -> Self {
        let folder = TempDir::with_prefix_in("a machine: ", env!("CARGO_TARGET_TMPDIR")).unwrap();
        Self {
            cache: folder.path().join("cache"),
            folder,
            wrapper: [wrapper.concat(), vec!["env"]].concat(),
        }
    }

    pub fn with_import(wrapper: &[&[&'static str]]) -> Self {
        let machine = Self::new(wrapper);
        succeeded(machine.vhca("setup --import").arg(&*ARCHIVE).output().unwrap());
        machine
    }

    pub fn cache(&self) -> PathBuf {
        self.cache.clone()
    }

    pub fn vhca(&self, words: &str) -> Command {
        let mut command = vhca(self.folder.path(), words);
        command.env("VHCA_CACHE", self.cache()).env_remove("VHCA_KERNEL");
        within(&self.wrapper, &command)
    }

    /// Checks that a guest boots and finds its HCA, and that no stage is left.
    pub fn assert_boots(&self) {
        let run = self.vhca("run --sm none --memory 512M --timeout 2m -- ibv_devices").output();
        assert!(succeeded(run.unwrap()).contains("vhca_0"));
        assert!(!self.cache().join("setup.new").exists());
    }
}

/// An export takes a minute, so this one borrows the set-up that the other tests use.
fn a_container_runs_guests_that_reach_only_what_is_shared() {
    let machine = Machine { cache: cache(), ..Machine::new(&[&STRANGER, &CONTAINER]) };
    let facts = succeeded(machine.vhca("doctor").output().unwrap());
    assert!(facts.contains("only QEMU's own") && facts.contains("max_user_namespaces"), "{facts}");
    assert_failed(machine.vhca("setup --with sl").output().unwrap(), 125, &["need a sandbox"]);
    assert_eq!(machine.cache().join("root").metadata().unwrap().mode() & 0o077, 0);

    let script = r#"stat -c '%U:%G %a' /home/user /etc/shadow /usr/bin/su /opt/vhca/init
        ls -A . ..; touch made; vhca-pair node0 ibv_rc_pingpong -e -n 10 >/dev/null"#;
    let mut run = machine.vhca("run --sm none --memory 512M --timeout 2m -- sh -ec");
    let own = machine.folder.path().file_name().unwrap().display();
    assert_eq!(
        succeeded(run.arg(script).output().unwrap()),
        format!(
            "user:user 700\nroot:shadow 640\nroot:root 4755\nroot:root 755\n.:\n\n..:\n{own}\n"
        )
    );
    assert!(machine.folder.path().join("made").exists());
}

fn it_has_no_secret_no_path_of_the_machine_and_no_tools() {
    let machine = Machine::with_import(&[]);
    let mut search = Command::new("grep");
    search.args(["-rlF", "-e"]).arg(cache()).args(["-e", env!("CARGO_TARGET_TMPDIR"), "."]);
    assert_eq!(text(&search.current_dir(machine.cache()).output().unwrap().stdout), "");
    let mut search = Command::new("grep");
    search.args([
        "-rlE",
        "PRIVATE KEY|::Proxy",
        "root/etc/apt",
        "root/etc/ssh",
        "root/etc/ssl",
        "root/var",
    ]);
    let found = text(
        &search.arg("--exclude-dir=dpkg").current_dir(machine.cache()).output().unwrap().stdout,
    );
    assert_eq!(found, "");
    let root = machine.cache().join("root");
    assert_eq!(root.metadata().unwrap().mode() & 0o077, 0);
    assert_eq!(fs::read(root.join("etc/machine-id")).unwrap_or_default(), b"");
    assert!(root.join("usr/bin/gcc").exists() && !root.join("usr/bin/rustc").exists());
    assert_eq!(fs::read_dir(root.join("usr/src")).unwrap().count(), 0);
}

fn a_stranger_with_no_network_runs_the_demo() {
    let machine = Machine::new(&[&STRANGER]);
    let demo = machine.vhca("demo").env("VHCA_ARCHIVE", &*ARCHIVE).output();
    assert!(succeeded(demo.unwrap()).contains("ib_read_bw"));
    let siw = machine.vhca("run --siw-nodes 0 --memory 512M --timeout 2m -- ibv_devices").output();
    assert!(succeeded(siw.unwrap()).contains("siw0"));
    assert!(
        succeeded(machine.vhca("doctor").output().unwrap()).contains("sandbox      bubblewrap")
    );
    succeeded(machine.vhca("clean").output().unwrap());
    assert!(!machine.cache().join("root").exists());
}

fn a_container_runs_the_demo_builds_and_leaves_nothing_behind() {
    let machine = Machine::with_import(&[&STRANGER, &CONTAINER]);
    assert!(succeeded(machine.vhca("demo").output().unwrap()).contains("ib_read_bw"));
    fs::write(machine.folder.path().join("app.c"), "int main(void) { return 0; }").unwrap();
    succeeded(machine.vhca("build -- gcc -o app app.c -libverbs").output().unwrap());

    let mut run = machine.vhca("run --sm none --memory 512M --timeout 2m -- sh -ec");
    let mut run = Stopping(run.arg("./app; echo running; sleep 100").spawn().unwrap());
    assert_eq!(first_line(run.0.stdout.as_mut().unwrap()), "running");
    let processes = descendants(run.0.id());
    let read =
        |process, file| text(&fs::read(format!("/proc/{process}/{file}")).unwrap_or_default());
    let qemu = processes.iter().find(|&&id| read(id, "cmdline").contains("vfio-user-pci")).unwrap();
    assert!(read(*qemu, "status").contains("Seccomp:\t2"));
    signal(&run.0, Signal::KILL);
    eventually("all is gone", || processes.iter().all(|&id| read(id, "cmdline").is_empty()));
}

/// Serves `body` to whoever has the password, and no more than `limit` bytes of it.
fn serve(body: Vec<u8>, limit: usize) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for mut client in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let request: String = lines.take_while(|line| !line.is_empty()).collect();
            if request.starts_with("GET /setup ") && request.contains("Basic YW5uOnNlY3JldA==") {
                write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len()).ok();
                client.write_all(&body[..limit.min(body.len())]).ok();
            } else {
                client.write_all(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n").ok();
            }
        }
    });
    format!("http://ann:secret@{address}")
}

fn a_bad_archive_is_named_and_costs_no_set_up() {
    let machine = Machine::new(&[]);
    let whole = fs::read(&*ARCHIVE).unwrap();
    let import = |source: &str| {
        let output =
            machine.vhca("setup --import").arg(source).env("no_proxy", "*").output().unwrap();
        assert!(!text(&output.stderr).contains("secret"));
        output
    };
    let server = serve(whole.clone(), usize::MAX);
    succeeded(import(&format!("{server}/setup")));
    let mark = machine.cache().join("root/old");
    fs::write(&mark, "").unwrap();

    let write = |name, bytes: &[u8]| fs::write(machine.folder.path().join(name), bytes).unwrap();
    let flipped = |index: usize| [&whole[..index], &[!whole[index]], &whole[index + 1..]].concat();
    write("flipped", &flipped(whole.len() / 2));
    write("checksum", &flipped(whole.len() - 1));
    write("cut", &whole[..whole.len() / 10]);
    write("page", b"<html>Not found</html>");
    write("empty", b"");
    write("vhca-setup.toml", b"version = '0.0.1'\nbuild = 'abc'\nbytes = 1\n");
    crate::host::install("zstd");
    succeeded(
        vhca(machine.folder.path(), "build -- tar --zstd -cf other vhca-setup.toml")
            .output()
            .unwrap(),
    );
    for (source, cause) in [
        ("flipped", "cannot import flipped: it is damaged"),
        ("checksum", "cannot import checksum: it is damaged"),
        ("cut", "cannot import cut: it is damaged or incomplete"),
        ("page", "cannot import page: it is not an archive"),
        ("empty", "cannot import empty: it is not an archive"),
        ("other", "cannot import other: it is for another vhca: version 0.0.1 of build abc"),
        ("missing", "cannot import missing: No such file"),
        (".", "cannot import .: Is a directory"),
        (&format!("{server}/mistyped"), "/mistyped: curl: (22)"),
        (&format!("{}/setup", serve(whole.clone(), 1 << 20)), "/setup: curl: (18)"),
    ] {
        let output = import(source);
        assert!(!text(&output.stderr).contains("setup.new"), "{output:?}");
        assert_failed(output, 125, &[cause]);
        assert!(mark.exists());
    }
    let mut killed = Stopping(machine.vhca("setup --import").arg(&*ARCHIVE).spawn().unwrap());
    eventually("it unpacks", || machine.cache().join("setup.new/root/usr").exists());
    killed.0.kill().unwrap();
    drop(killed);
    machine.assert_boots();
    assert!(mark.exists());
    let export = machine.vhca("setup --export no/such/folder").output().unwrap();
    assert_failed(
        export,
        125,
        &["cannot write no/such/folder: No such file or directory (os error 2)\n"],
    );
}
