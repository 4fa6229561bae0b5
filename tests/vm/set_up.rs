//! A set-up loses nothing, leaks nothing, and changes the host only with consent.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    os::unix::fs::symlink,
    path::Path,
    process::Command,
    sync::mpsc,
    thread,
};

use libtest_mimic::Trial;

use crate::{
    cluster,
    command_line::folder,
    host::{
        Stopping, assert_failed, cache, install_script, processes_with, succeeded, text, vhca,
        within,
    },
    trials, without_vm,
};

pub fn trials() -> Vec<Trial> {
    without_vm(trials!("set_up":
        a_mirror_that_fails_costs_no_set_up_and_leaks_no_password,
        sudo_runs_only_with_consent,
        a_source_that_an_image_chooses_is_confined,
    ))
}

/// A proxy that refuses everything. It calls `inspect` while a client waits for its answer.
fn proxy(inspect: impl Fn(&str) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for mut client in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            inspect(&lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n"));
            client.write_all(b"HTTP/1.1 404 Not Found\r\nConnection: close\r\n\r\n").ok();
        }
    });
    address
}

fn a_mirror_that_fails_costs_no_set_up_and_leaks_no_password() {
    // A new root waits until no guest runs.
    cluster::shut_down();
    let password = format!("secret{}", fastrand::u64(..));
    let (sender, requests) = mpsc::channel();
    let mark = password.clone();
    let address =
        proxy(move |request| _ = sender.send((request.to_owned(), processes_with(&mark))));
    let folder = folder();
    let doctor = || {
        let facts = succeeded(vhca(folder.path(), "doctor").output().unwrap());
        facts.lines().filter(|line| line.contains("ready: ")).map(String::from).collect::<Vec<_>>()
    };
    let before = doctor();

    // The host's own settings could name another proxy.
    let proxy = format!("http://ann:{password}@{address}");
    let settings = folder.path().join("apt.conf");
    fs::write(&settings, format!("Dir::Etc::Parts \"/none\"; Acquire::http::Proxy \"{proxy}\";"))
        .unwrap();
    let mirror = format!("setup --mirror http://bob:{password}@{address}/mistyped");
    let mut setup = vhca(folder.path(), &mirror);
    setup.env("http_proxy", proxy).env("APT_CONFIG", settings).env_remove("no_proxy");
    let output = Stopping(setup.spawn().unwrap()).output();
    assert!(!text(&output.stderr).contains(&password));
    assert_failed(output, 125, &["mistyped", "404"]);

    let requests: Vec<_> = requests.try_iter().collect();
    assert!(requests.iter().any(|(request, _)| request.contains("\nAuthorization: Basic")));
    assert!(requests.iter().any(|(request, _)| request.contains("Proxy-Authorization: Basic")));
    assert!(requests.iter().all(|(_, processes)| processes.is_empty()), "{requests:?}");
    let mut search = Command::new("grep");
    search
        .args(["-rl", &password, "logs", "stamps", "root/etc", "apt/mirror", "apt/sources.list"])
        .current_dir(cache());
    assert_eq!(text(&search.output().unwrap().stdout), "");
    assert!(before.len() == 9 && doctor() == before && !cache().join("setup.new").exists());
    succeeded(vhca(folder.path(), "build -- gcc --version").output().unwrap());
}

/// The user is an ordinary one, whose machine lacks every tool and whose sudo needs no password.
fn sudo_runs_only_with_consent() {
    let folder = folder();
    let tools = folder.path().join("bin");
    let log = folder.path().join("log");
    fs::create_dir(&tools).unwrap();
    install_script(&tools.join("sudo"), r#"echo "$@" >>log"#);
    let path = format!("PATH={}", tools.display());
    let run = |words| {
        let mut command = vhca(folder.path(), words);
        command.env("VHCA_CACHE", folder.path().join("cache"));
        let user = ["unshare", "--map-user=4242", "--map-group=4242", "env", &path];
        within(&user, &command).output().unwrap()
    };
    for words in ["setup", "run -- true", "up", "build -- true"] {
        assert_failed(run(words), 125, &["bubblewrap", "With --yes"]);
    }
    succeeded(run("clean"));
    assert!(!log.exists());
    assert_failed(run("setup --yes"), 125, &["running as root"]);
    let commands = fs::read_to_string(log).unwrap();
    assert!(commands.contains(" install ") && !commands.contains("sysctl"), "{commands}");
}

fn a_source_that_an_image_chooses_is_confined() {
    let folder = folder();
    let libraries = folder.path().join("image/usr/lib/x86_64-linux-gnu");
    fs::create_dir_all(&libraries).unwrap();
    let stock = cache().join("root/usr/lib/x86_64-linux-gnu");
    let libibverbs = fs::read_link(stock.join("libibverbs.so.1")).unwrap();
    for file in [Path::new("libc.so.6"), &libibverbs] {
        fs::copy(stock.join(file), libraries.join(file)).unwrap();
    }
    symlink(libibverbs, libraries.join("libibverbs.so.1")).unwrap();

    let source = folder.path().join("source");
    fs::create_dir_all(source.join("libibverbs")).unwrap();
    fs::write(source.join("libibverbs/driver.h"), "").unwrap();
    let probe = r#"grep CapEff /proc/self/status; echo interfaces $(tail -n +3 /proc/net/dev | cut -d: -f1).
        echo writable $(findmnt -rno TARGET -O rw -t notmpfs,proc,devpts,devtmpfs | grep -v ^/dev/)."#;
    install_script(&source.join("probe"), probe);
    let build = "execute_process(COMMAND sh ${CMAKE_SOURCE_DIR}/probe)\nmessage(FATAL_ERROR done)";
    fs::write(source.join("CMakeLists.txt"), format!("project(x NONE)\n{build}")).unwrap();
    let output = vhca(folder.path(), "provider image --source source").output().unwrap();
    assert_failed(output, 125, &["own-root.log"]);
    let log = fs::read_to_string(cache().join("logs/own-root.log")).unwrap();
    for fact in ["CapEff:\t0000000000000000", "interfaces lo.", "writable /vhca/work/own-root."] {
        assert!(log.contains(fact), "no `{fact}` in {log}");
    }
}
