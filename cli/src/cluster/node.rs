//! One node: its QEMU, and the two virtiofsd processes that serve its files.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::Command,
};

use anyhow::{Result, bail, ensure};

use super::{
    Plan,
    folder::{IN_SANDBOX, RunFolder},
    guest_files, network,
};
use crate::{
    assets,
    host::accel::Accel,
    process::{Process, exit_code, tail},
    sandbox::Sandbox,
    setup::GUEST_USER,
    signals,
};

/// What the guest's init prints when it takes logins.
const READY: &str = "vhca: ready";
/// Enough for a kernel's report of a panic.
const CONSOLE_LINES: usize = 60;
/// Where a virtiofsd sees what it serves.
const SHARED: &str = "/shared";

pub(super) struct Node {
    number: u8,
    qemu: Process,
    _file_servers: [Process; 2],
    console: PathBuf,
    /// What QEMU and the file servers print.
    log: PathBuf,
}

impl Node {
    pub(super) fn start(plan: &Plan, folder: &RunFolder, number: u8) -> Result<Self> {
        let path = |suffix| folder.path().join(format!("node{number}.{suffix}"));
        let log = File::options().create(true).append(true).open(path("log"))?;
        let mut file_servers = [
            Process::background(&mut root_server(plan, folder, number)?, &log)?,
            Process::background(&mut workdir_server(plan, folder, number)?, &log)?,
        ];
        signals::wait_for(|| {
            for server in &mut file_servers {
                ensure!(
                    server.ended()?.is_none(),
                    "virtiofsd did not start:\n{}",
                    tail(&path("log"), CONSOLE_LINES)
                );
            }
            Ok((path("root").exists() && path("work").exists()).then_some(()))
        })?;
        let qemu = Process::background(&mut qemu(plan, folder, number)?, &log)?;
        Ok(Self {
            number,
            qemu,
            _file_servers: file_servers,
            console: path("console"),
            log: path("log"),
        })
    }

    pub(super) fn is_ready(&self) -> bool {
        self.console_has(READY)
    }

    /// Fails if QEMU has ended.
    pub(super) fn check(&mut self) -> Result<()> {
        let Some(status) = self.qemu.ended()? else {
            return Ok(());
        };
        let problem = match (self.is_ready(), self.console_has("Kernel panic")) {
            (false, _) => "failed to boot",
            (true, true) => "had a kernel panic",
            (true, false) => "has stopped",
        };
        // A QEMU that is killed, for lack of memory say, leaves no word in any log.
        bail!(self.report(&match exit_code(status) {
            0 => problem.into(),
            code @ 129.. => format!("{problem}: signal {} killed its QEMU", code - 128),
            code => format!("{problem}: its QEMU ended with status {code}"),
        }))
    }

    /// Says what went wrong with the node, and what it last printed.
    pub(super) fn report(&self, problem: &str) -> String {
        let mut report = format!("node{} {problem}", self.number);
        for (source, path) in [("Its console", &self.console), ("QEMU's log", &self.log)] {
            let end = tail(path, CONSOLE_LINES);
            if !end.is_empty() {
                report += &format!("\n{source} ends with:\n  {}", end.replace('\n', "\n  "));
            }
        }
        report
    }

    fn console_has(&self, text: &str) -> bool {
        fs::read(&self.console)
            .is_ok_and(|console| String::from_utf8_lossy(&console).contains(text))
    }
}

fn sandbox(plan: &Plan, folder: &RunFolder) -> Result<Sandbox> {
    Ok(Sandbox::read_only(&plan.installation.root)?.bind(folder.path(), IN_SANDBOX))
}

fn virtiofsd(sandbox: Sandbox, socket: &str) -> Command {
    let mut command = sandbox.run("/usr/libexec/virtiofsd");
    // bubblewrap is the sandbox. The guest's overlay would not cross submounts.
    command.args([
        "--sandbox=none",
        "--no-announce-submounts",
        "--inode-file-handles=never",
        "--log-level=error",
    ]);
    command
        .args([format!("--shared-dir={SHARED}"), format!("--socket-path={IN_SANDBOX}/{socket}")]);
    command
}

fn root_server(plan: &Plan, folder: &RunFolder, node: u8) -> Result<Command> {
    let sandbox = sandbox(plan, folder)?
        .bind_read_only(&plan.installation.root, SHARED)
        .bind_read_only(&folder.path().join(guest_files::FOLDER), format!("{SHARED}/opt/vhca"))
        .bind_read_only(
            &plan.installation.boot,
            format!("{SHARED}/opt/vhca/{}", guest_files::BOOT),
        );
    let mut command = virtiofsd(sandbox, &format!("node{node}.root"));
    command.args(["--readonly", "--cache=always"]);
    Ok(command)
}

fn workdir_server(plan: &Plan, folder: &RunFolder, node: u8) -> Result<Command> {
    let workdir = plan.workdir.clone().unwrap_or_else(|| folder.path().join("work"));
    fs::create_dir_all(&workdir)?;
    let mut command =
        virtiofsd(sandbox(plan, folder)?.bind(&workdir, SHARED), &format!("node{node}.work"));
    // Without a cache, each node and the host see the others' writes at once.
    command.args(["--cache=never", "--allow-mmap"]);
    // In the guest every file is the command's. On the host, what it creates is the caller's.
    let owner = if plan.options.user { GUEST_USER.1 } else { 0 };
    for id in ["uid", "gid"] {
        command.arg(format!("--translate-{id}=squash-guest:0:0:{}", u32::MAX));
        command.arg(format!("--translate-{id}=squash-host:0:{owner}:{}", u32::MAX));
    }
    Ok(command)
}

fn qemu(plan: &Plan, folder: &RunFolder, node: u8) -> Result<Command> {
    let options = &plan.options;
    let boot = format!("{IN_SANDBOX}/{}/{}", guest_files::FOLDER, guest_files::BOOT);
    let mut sandbox = sandbox(plan, folder)?.bind_read_only(&plan.installation.boot, boot);
    for (hca, socket) in options.server.iter().enumerate() {
        sandbox = sandbox.bind(&socket.canonicalize()?, format!("{IN_SANDBOX}/hca{hca}"));
    }
    if options.host_network {
        sandbox = sandbox.with_network();
    }
    let (accel, cpu) = match plan.accel {
        Accel::Kvm => {
            sandbox = sandbox.device("/dev/kvm");
            ("kvm", "host")
        }
        Accel::Tcg => ("tcg,thread=multi", "max,la57=off"),
    };
    let driver = match options.guest.driver {
        _ if options.rxe_nodes.contains(&node) => "rxe",
        Some(_) => "own",
        None => "vhca",
    };
    let values = [
        ("{node}", node.to_string()),
        ("{node_hex}", format!("{node:02x}")),
        ("{accel}", accel.into()),
        ("{sm}", options.sm.name().into()),
        ("{link}", if plan.is_roce() { "roce" } else { "ib" }.into()),
        ("{driver}", driver.into()),
        ("{cpu}", cpu.into()),
        ("{cpus}", options.cpus.to_string()),
        ("{max_cpus}", options.cpus.max(2).to_string()),
        ("{memory_mib}", options.memory_mib.to_string()),
    ];
    let mut command = sandbox.run("qemu-system-x86_64");
    let parts = [("iommu: ", options.guest.iommu), ("gdb: ", options.guest.gdb), ("", true)];
    for line in assets::text("qemu-config/node.args")?.lines() {
        let mut wanted =
            parts.iter().filter(|part| part.1).filter_map(|part| line.strip_prefix(part.0));
        let Some(line) = wanted.find(|line| line.starts_with('-')) else { continue };
        let line =
            values.iter().fold(line.to_owned(), |line, (name, value)| line.replace(name, value));
        if line.contains("{hca}") {
            for (hca, _) in
                plan.device.topology.hosted().enumerate().filter(|&(_, owner)| owner == node)
            {
                command.args(line.replace("{hca}", &hca.to_string()).splitn(2, ' '));
            }
        } else {
            command.args(line.splitn(2, ' '));
        }
    }
    command.args(network::qemu_arguments(plan, node));
    Ok(command)
}
