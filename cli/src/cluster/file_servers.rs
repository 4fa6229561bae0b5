//! The two processes that serve a node's files. Each is this program again.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use vhca_file_server::{ForeignTree, Private, Resolution, Root, SharedFolder, Shares};

use super::{
    Plan,
    folder::{self, RunFolder},
    guest_files,
};
use crate::{
    args::{FileServer, Share},
    files::private_paths,
    process::{Process, own_program, tail},
    setup::{GUEST_UID, OWNERS},
};

/// The file in the cluster's folder in which the servers describe an update that was lost.
const CONFLICTS: &str = "conflicts";

/// Starts the server of the node's root, and that of the shared folders.
pub(super) fn start(plan: &Plan, folder: &RunFolder, node: u8, log: &File) -> Result<[Process; 2]> {
    let start = |socket: &str, arguments: Vec<OsString>| {
        let mut command = own_program();
        let listener = folder.listen(&format!("node{node}.{socket}"))?;
        command.arg("serve-files").args(arguments).current_dir(folder.path());
        command.stdin(OwnedFd::from(listener)).stdout(log.try_clone()?).stderr(log.try_clone()?);
        Process::detached(&mut command)
    };

    let installation = &plan.installation;
    let mut root = vec![
        "root".into(),
        (&installation.root).into(),
        (&installation.boot).into(),
        guest_files::settings(node).into(),
    ];
    if let Some((_, own)) = &plan.own_root {
        root.extend(["--own".into(), (&own.folder).into()]);
        let hidden = own.hidden_folders().into_iter().chain(private_paths());
        // An unpacked image lies in the cache.
        let hidden = hidden.filter(|path| !own.folder.starts_with(path));
        root.extend(hidden.flat_map(|path| ["--hidden".into(), path.into()]));
    }

    let top = plan.shares.as_ref().map_or(folder.path().join("work"), |it| it.top().into());
    fs::create_dir_all(&top)?;
    let owner = if plan.options.user { GUEST_UID } else { 0 };
    let mut shared = vec!["shared".into(), node.to_string().into(), owner.to_string().into()];
    for share in plan.shares.iter().flat_map(|shares| &shares.list) {
        shared.extend(["--share".into(), share.to_argument()]);
    }
    shared.push(top.into());
    shared.extend(private_paths().into_iter().map(OsString::from));
    Ok([start("root", root)?, start("work", shared)?])
}

/// Fails if an update has been lost between a node's mapping and another writer.
pub(super) fn check_conflicts(folder: &RunFolder) -> Result<()> {
    let place = tail(&folder.path().join(CONFLICTS), 1);
    ensure!(
        place.is_empty(),
        "an update is lost, since a node has changed {place} through a mapping and another writer has too. \
         Nodes share no memory, so use read and write there, and for SQLite no WAL"
    );
    Ok(())
}

/// Runs a file server in this process, in the cluster's folder. Standard input is QEMU's socket.
pub(crate) fn serve(server: FileServer) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::thread::set_name(c"vhca-files")?;
    let listener = io::stdin().as_fd().try_clone_to_owned()?.into();
    match server {
        FileServer::Root { root, boot, settings, own, hidden } => {
            let guest = Path::new("/opt/vhca");
            let owners = fs::read(root.join(OWNERS))
                .context("cannot read the owners of the root's files")?;
            let mounts = [
                (guest.join("busybox"), root.join("usr/bin/busybox")),
                ("/".into(), root),
                (guest.into(), folder::GUEST_FOLDER.into()),
                (guest.join(guest_files::BOOT), boot),
                (guest.join("settings"), settings),
            ];
            let mut root = Root::new(mounts, &owners).context("cannot open the guests' root")?;
            if let Some(folder) = own {
                let resolve = |path: &PathBuf| Ok(Resolution::of(path)?.target);
                let hidden = hidden.iter().map(resolve).collect::<io::Result<_>>()?;
                let is_public_only = folder == Path::new("/");
                let own = ForeignTree { folder, hidden, is_public_only };
                root.mount_foreign(guest.join(guest_files::OWN_ROOT), own);
            }
            Ok(vhca_file_server::serve(root, listener, PathBuf::new())?)
        }
        FileServer::Shared { project, node, owner, folder, private: paths } => {
            let mut private = Private::default();
            paths.iter().try_for_each(|path| private.hide(path))?;
            // Other clusters have their folders beside this one's.
            private.hide_prefix(&env::current_dir()?.join(".."), folder::PREFIX)?;
            let mut shares = Shares::default();
            for Share { folder, is_read_only } in &project.share {
                let added = private.pin(folder).and_then(|_| shares.add(folder, *is_read_only));
                added.with_context(|| format!("cannot share {}", folder.display()))?;
            }
            let conflicts = File::options().create(true).append(true).open(CONFLICTS)?;
            let shared = SharedFolder::new(&folder, shares, owner, private, conflicts)
                .with_context(|| format!("cannot share {}", folder.display()))?;
            Ok(vhca_file_server::serve(shared, listener, format!("node{node}.locks").into())?)
        }
    }
}
