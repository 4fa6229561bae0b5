//! Requests as a guest's kernel makes them, or as a hostile one might.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
};

use nix::libc::{F_RDLCK, F_UNLCK, F_WRLCK, O_APPEND, O_RDWR, S_IFCHR, S_IFREG};
use tempfile::TempDir;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::*;
use crate::Root;

const TOP: u64 = FUSE_ROOT_ID;

struct Guest<F = SharedFolder>(F);

impl<F: FileSystem> Guest<F> {
    fn call(
        &mut self,
        opcode: fuse_opcode,
        nodeid: u64,
        argument: impl IntoBytes + Immutable,
        rest: &str,
    ) -> Reply {
        let header = fuse_in_header { opcode: opcode as u32, nodeid, ..Default::default() };
        let bytes = [header.as_bytes(), argument.as_bytes(), rest.as_bytes(), b"\0"].concat();
        self.0.execute(Request::parse(&bytes).unwrap())
    }

    fn look_up(&mut self, parent: u64, name: &str) -> Result<u64, Errno> {
        Ok(first(self.call(FUSE_LOOKUP, parent, (), name)?))
    }

    fn read(&mut self, id: u64, fh: u64) -> Reply {
        self.call(FUSE_READ, id, fuse_read_in { fh, size: 4096, ..Default::default() }, "")
    }
}

/// A node id and a handle.
#[derive(Clone, Copy)]
struct Open(u64, u64);

impl Guest {
    fn new(folder: &Path) -> Self {
        Self::hiding(folder, Private::default())
    }

    fn hiding(folder: &Path, private: Private) -> Self {
        Self(
            SharedFolder::new(folder, Shares::default(), 0, private, tempfile::tempfile().unwrap())
                .unwrap(),
        )
    }

    fn create(&mut self, name: &str, mode: u32) -> Result<Open, Errno> {
        let new = fuse_create_in { flags: O_RDWR as u32, mode, ..Default::default() };
        let reply = self.call(FUSE_CREATE, TOP, new, name)?;
        Ok(Open(first(reply.clone()), first(reply[size_of::<fuse_entry_out>()..].into())))
    }

    fn lock(&mut self, opcode: fuse_opcode, file: Open, owner: u64, kind: i32, byte: u64) -> Reply {
        let lk = fuse_file_lock { start: byte, end: byte, type_: kind as u32, pid: owner as u32 };
        self.call(opcode, file.0, fuse_lk_in { fh: file.1, owner, lk, ..Default::default() }, "")
    }

    fn flock(&mut self, file: Open, kind: i32) -> Reply {
        let lk = fuse_file_lock { type_: kind as u32, ..Default::default() };
        let lock = fuse_lk_in { fh: file.1, lk, lk_flags: FUSE_LK_FLOCK, ..Default::default() };
        self.call(FUSE_SETLK, file.0, lock, "")
    }

    fn release(&mut self, file: Open) {
        let release = fuse_release_in { fh: file.1, ..Default::default() };
        self.call(FUSE_RELEASE, file.0, release, "").unwrap();
    }

    fn write(&mut self, file: Open, flags: i32, write_flags: u32, data: &str) {
        let size = data.len() as u32;
        let flags = flags as u32;
        let write = fuse_write_in { fh: file.1, size, flags, write_flags, ..Default::default() };
        self.call(FUSE_WRITE, file.0, write, data).unwrap();
    }

    fn list(&mut self) -> String {
        let fh = first(self.call(FUSE_OPENDIR, TOP, (), "").unwrap());
        let range = fuse_read_in { fh, size: 4096, ..Default::default() };
        String::from_utf8_lossy(&self.call(FUSE_READDIR, TOP, range, "").unwrap()).into()
    }
}

fn first(reply: Vec<u8>) -> u64 {
    u64::read_from_prefix(&reply).unwrap().0
}

/// Two nodes that have one file open.
fn two_nodes() -> (TempDir, [(Guest, Open); 2]) {
    let folder = TempDir::new().unwrap();
    let nodes = [(); 2].map(|()| {
        let mut node = Guest::new(folder.path());
        let file = node.create("file", 0o644).unwrap();
        (node, file)
    });
    (folder, nodes)
}

#[test]
fn flock_holds_across_nodes_until_the_file_is_released() {
    let (_folder, [(mut a, at_a), (mut b, at_b)]) = two_nodes();
    a.flock(at_a, F_RDLCK).unwrap();
    b.flock(at_b, F_RDLCK).unwrap();
    assert_eq!(b.flock(at_b, F_WRLCK), Err(Errno::AGAIN));
    a.release(at_a);
    b.flock(at_b, F_WRLCK).unwrap();
}

#[test]
fn fcntl_locks_belong_to_a_process_and_end_with_its_close() {
    let (_folder, [(mut a, at_a), (mut b, at_b)]) = two_nodes();
    let again = a.create("file", 0o644).unwrap();
    a.lock(FUSE_SETLK, at_a, 7, F_WRLCK, 0).unwrap();
    a.lock(FUSE_SETLK, again, 7, F_WRLCK, 0).unwrap();
    assert_eq!(a.lock(FUSE_SETLK, at_a, 8, F_RDLCK, 0), Err(Errno::AGAIN));
    assert_eq!(b.lock(FUSE_SETLK, at_b, 7, F_RDLCK, 0), Err(Errno::AGAIN));
    b.lock(FUSE_SETLK, at_b, 7, F_WRLCK, 1).unwrap();

    let mut holder = |byte| {
        let reply = a.lock(FUSE_GETLK, at_a, 8, F_RDLCK, byte).unwrap();
        let lock = fuse_file_lock::read_from_bytes(&reply).unwrap();
        (lock.type_ as i32, lock.pid)
    };
    assert_eq!([0, 1, 2].map(&mut holder), [(F_WRLCK, 7), (F_WRLCK, 0), (F_UNLCK, 0)]);

    let close = fuse_flush_in { fh: again.1, lock_owner: 7, ..Default::default() };
    a.call(FUSE_FLUSH, again.0, close, "").unwrap();
    b.lock(FUSE_SETLK, at_b, 7, F_WRLCK, 0).unwrap();
}

#[test]
fn a_new_kernel_holds_none_of_the_old_ones_locks() {
    let (_folder, [(mut a, at_a), (mut b, at_b)]) = two_nodes();
    a.flock(at_a, F_WRLCK).unwrap();
    a.lock(FUSE_SETLK, at_a, 7, F_WRLCK, 0).unwrap();
    a.call(FUSE_INIT, 0, fuse_init_in::default(), "").unwrap();
    b.flock(at_b, F_WRLCK).unwrap();
    b.lock(FUSE_SETLK, at_b, 7, F_WRLCK, 0).unwrap();
}

#[test]
fn two_processes_that_wait_for_each_other_get_edeadlk() {
    let (_folder, [(mut node, file), _]) = two_nodes();
    node.lock(FUSE_SETLKW, file, 7, F_WRLCK, 0).unwrap();
    node.lock(FUSE_SETLKW, file, 8, F_WRLCK, 1).unwrap();
    assert_eq!(node.lock(FUSE_SETLKW, file, 7, F_WRLCK, 1), Err(Errno::AGAIN));
    assert_eq!(node.lock(FUSE_SETLKW, file, 9, F_WRLCK, 0), Err(Errno::AGAIN));
    assert_eq!(node.lock(FUSE_SETLKW, file, 8, F_WRLCK, 0), Err(Errno::DEADLK));
}

#[test]
fn appends_of_two_nodes_are_both_kept_and_a_mapped_page_keeps_its_place() {
    let (folder, [(mut a, at_a), (mut b, at_b)]) = two_nodes();
    a.write(at_a, O_APPEND, 0, "one ");
    b.write(at_b, O_APPEND, 0, "two");
    a.write(at_a, O_APPEND, FUSE_WRITE_CACHE, "O");
    assert_eq!(fs::read_to_string(folder.path().join("file")).unwrap(), "One two");
}

#[test]
fn stores_to_one_mapped_page_are_merged_unless_they_conflict() {
    let (folder, [(mut a, at_a), (mut b, at_b)]) = two_nodes();
    let path = folder.path().join("file");
    fs::write(&path, "one two").unwrap();
    a.read(at_a.0, at_a.1).unwrap();
    b.read(at_b.0, at_b.1).unwrap();
    a.write(at_a, 0, FUSE_WRITE_CACHE, "ONE two");
    b.write(at_b, 0, FUSE_WRITE_CACHE, "one TWO");
    a.write(at_a, 0, FUSE_WRITE_CACHE, "111 two");
    assert_eq!(fs::read_to_string(&path).unwrap(), "111 TWO");

    // Both have added to a counter, so its new value is the same and is wrong.
    let write =
        fuse_write_in { fh: at_a.1, size: 7, write_flags: FUSE_WRITE_CACHE, ..Default::default() };
    assert_eq!(a.call(FUSE_WRITE, at_a.0, write, "111 tWo"), Err(Errno::IO));
    let conflicts = fs::read_to_string(inodes::path_of(&a.0.conflicts)).unwrap();
    assert!(conflicts.starts_with("byte 5 of /") && conflicts.ends_with("/file\n"), "{conflicts}");
}

#[test]
fn no_set_id_file_or_device_node_is_left() {
    let folder = TempDir::new().unwrap();
    let mode = |name| folder.path().join(name).metadata().unwrap().mode() & 0o7777;
    fs::write(folder.path().join("old"), "").unwrap();
    fs::set_permissions(folder.path().join("old"), fs::Permissions::from_mode(0o6755)).unwrap();
    let mut guest = Guest::new(folder.path());

    let new = guest.create("new", 0o6755).unwrap();
    assert_eq!(mode("new"), 0o755);
    let change = fuse_setattr_in { valid: FATTR_MODE, mode: 0o6711, ..Default::default() };
    guest.call(FUSE_SETATTR, new.0, change, "").unwrap();
    let node = |mode| fuse_mknod_in { mode, rdev: 0x103, ..Default::default() };
    guest.call(FUSE_MKNOD, TOP, node(S_IFREG | 0o6700), "node").unwrap();
    assert_eq!(guest.call(FUSE_MKNOD, TOP, node(S_IFCHR | 0o666), "null"), Err(Errno::PERM));
    let whiteout = fuse_rename2_in { newdir: TOP, flags: 4, padding: 0 };
    assert_eq!(guest.call(FUSE_RENAME2, TOP, whiteout, "node\0moved"), Err(Errno::INVAL));

    let old = guest.create("old", 0).unwrap();
    assert_eq!(guest.call(FUSE_LINK, TOP, old.0, "copy"), Err(Errno::PERM));
    guest.write(old, 0, 0, "code");
    assert_eq!(["new", "node", "old"].map(mode), [0o711, 0o700, 0o755]);
}

#[test]
fn no_name_or_symlink_leads_out_of_either_tree() {
    let outside = TempDir::new().unwrap();
    let top = outside.path().join("top");
    let secret = outside.path().join("secret");
    fs::create_dir(&top).unwrap();
    fs::write(&secret, "secret").unwrap();
    symlink(outside.path(), top.join("folder")).unwrap();
    symlink(&secret, top.join("file")).unwrap();

    fn try_to_leave<F: FileSystem>(mut guest: Guest<F>) -> (Guest<F>, u64) {
        for name in ["..", ".", "", "../secret", "folder/secret", "/etc"] {
            assert_eq!(guest.look_up(TOP, name), Err(Errno::INVAL), "{name}");
        }
        let [folder, file] = ["folder", "file"].map(|name| guest.look_up(TOP, name).unwrap());
        assert!(guest.look_up(folder, "secret").is_err());
        assert!(guest.call(FUSE_OPEN, file, fuse_open_in::default(), "").is_err());
        assert!(guest.call(FUSE_OPENDIR, folder, (), "").is_err());
        assert!(guest.read(file, 0).is_err());
        for valid in [FATTR_SIZE, FATTR_MODE, FATTR_MTIME] {
            guest
                .call(FUSE_SETATTR, file, fuse_setattr_in { valid, ..Default::default() }, "")
                .ok();
        }
        (guest, file)
    }
    let facts =
        || secret.metadata().map(|it| (it.len(), it.mode(), it.mtime(), it.nlink())).unwrap();
    let before = facts();
    try_to_leave(Guest(Root::new([("/".into(), top.clone())], b"").unwrap()));
    let (mut guest, file) = try_to_leave(Guest::new(&top));
    assert!(guest.create("file", 0o644).is_err());
    guest.call(FUSE_LINK, TOP, file, "link").unwrap();
    assert_eq!(facts(), before);
}

#[test]
fn the_host_kernels_interfaces_are_not_served() {
    assert_eq!(Guest::new("/".as_ref()).look_up(TOP, "proc"), Err(Errno::ACCESS));
}

#[test]
fn private_files_cannot_be_seen_made_or_moved() {
    let home = TempDir::new().unwrap();
    let path = |name| home.path().join(name);
    for folder in ["disk/cache", "run-1", "other"] {
        fs::create_dir_all(path(folder)).unwrap();
    }
    symlink("disk", path("link")).unwrap();
    let mut private = Private::default();
    private.hide(&path("link/cache")).unwrap();
    private.hide(&path("config/key")).unwrap();
    private.hide_prefix(home.path(), "run-").unwrap();
    let mut guest = Guest::hiding(home.path(), private);

    let disk = guest.look_up(TOP, "disk").unwrap();
    assert_eq!(guest.look_up(disk, "cache"), Err(Errno::NOENT));
    assert_eq!(guest.look_up(TOP, "run-1"), Err(Errno::NOENT));
    assert!(guest.list().contains("other") && !guest.list().contains("run-1"));
    for names in ["disk\0moved", "link\0moved", "other\0config", "other\0run-1", "run-1\0moved"] {
        assert_eq!(guest.call(FUSE_RENAME, TOP, TOP, names), Err(Errno::PERM), "{names}");
    }
    assert_eq!(guest.call(FUSE_UNLINK, TOP, (), "link"), Err(Errno::PERM));
    assert_eq!(guest.call(FUSE_RMDIR, disk, (), "cache"), Err(Errno::PERM));
    assert_eq!(guest.call(FUSE_SYMLINK, TOP, (), "config\0other"), Err(Errno::PERM));
    guest.call(FUSE_RENAME, TOP, TOP, "other\0moved").unwrap();

    fs::create_dir(path("config")).unwrap();
    fs::write(path(".vhca-tmp-key"), "").unwrap();
    for made_since in ["config", ".vhca-tmp-key"] {
        assert_eq!(guest.look_up(TOP, made_since), Err(Errno::NOENT));
    }
}

#[test]
fn the_root_is_put_together_from_its_mounts_and_is_read_only() {
    let [top, extra] = [(); 2].map(|()| TempDir::new().unwrap());
    fs::create_dir(top.path().join("opt")).unwrap();
    fs::write(extra.path().join("file"), "text").unwrap();
    let mounts = [("/", &top), ("/opt", &extra)].map(|(at, it)| (at.into(), it.path().into()));
    let mut guest = Guest(Root::new(mounts, b"").unwrap());
    let opt = guest.look_up(TOP, "opt").unwrap();
    let file = guest.look_up(opt, "file").unwrap();
    assert_eq!(guest.read(file, 0).unwrap(), b"text");
    assert_eq!(guest.look_up(opt, "missing"), Ok(0));
    assert_eq!(guest.call(FUSE_UNLINK, opt, (), "file"), Err(Errno::ROFS));
}

#[test]
fn random_requests_cause_no_panic() {
    let (_folder, [(mut guest, _), _]) = two_nodes();
    let mut random = fastrand::Rng::with_seed(1);
    let words = [0, 1, 2, 3, 0x61, 1 << 32, i64::MAX as u64, u64::MAX];
    let mut successes = 0;
    for _ in 0..20_000 {
        // INIT would close the file.
        let opcode = Some(random.u32(..54)).filter(|&it| it != FUSE_INIT as u32).unwrap_or(0);
        let header = fuse_in_header { opcode, nodeid: random.u64(..4), ..Default::default() };
        let mut bytes = header.as_bytes().to_vec();
        (0..random.usize(..13))
            .for_each(|_| bytes.extend(random.choice(words).unwrap().as_bytes()));
        // FALLOCATE would fill the disk.
        if opcode != FUSE_FALLOCATE as u32 {
            successes += u32::from(guest.0.execute(Request::parse(&bytes).unwrap()).is_ok());
        }
    }
    assert!(successes > 1000, "{successes}");
}

#[test]
fn a_read_only_share_takes_no_change_by_any_way() {
    let [top, apart] = [(); 2].map(|()| TempDir::new().unwrap());
    let mut shares = Shares::default();
    let folders = [top.path().join("data"), apart.path().into(), top.path().join("data/out")];
    for (folder, is_read_only) in folders.iter().zip([true, true, false]) {
        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join("file"), "old").unwrap();
        shares.add(folder, is_read_only).unwrap();
    }
    let conflicts = tempfile::tempfile().unwrap();
    let mut guest =
        Guest(SharedFolder::new(top.path(), shares, 0, Private::default(), conflicts).unwrap());
    assert!(!guest.list().contains("share"));
    let opening = |flags: i32| fuse_open_in { flags: flags as u32, ..Default::default() };
    for name in ["data".into(), share_name(1)] {
        let folder = guest.look_up(TOP, &name).unwrap();
        let file = guest.look_up(folder, "file").unwrap();
        let truncation = fuse_setattr_in { valid: FATTR_SIZE, ..Default::default() };
        let changes = [
            guest.call(FUSE_OPEN, file, opening(O_RDWR), ""),
            guest.call(FUSE_OPEN, file, opening(nix::libc::O_TRUNC), ""),
            guest.call(FUSE_SETATTR, file, truncation, ""),
            guest.call(FUSE_CREATE, folder, fuse_create_in::default(), "new"),
            guest.call(FUSE_MKDIR, folder, fuse_mkdir_in::default(), "new"),
            guest.call(FUSE_UNLINK, folder, (), "file"),
            guest.call(FUSE_RENAME, folder, fuse_rename_in { newdir: TOP }, "file\0moved"),
            guest.call(FUSE_LINK, TOP, fuse_link_in { oldnodeid: file }, "alias"),
        ];
        assert_eq!(changes.map(Result::err), [Some(Errno::ROFS); 8]);
        let handle = first(guest.call(FUSE_OPEN, file, opening(0), "").unwrap());
        assert_eq!(guest.read(file, handle).unwrap(), b"old");
    }
    let data = guest.look_up(TOP, "data").unwrap();
    let out = guest.look_up(data, "out").unwrap();
    guest.call(FUSE_UNLINK, out, (), "file").unwrap();
    assert_eq!(guest.look_up(data, &share_name(1)), Err(Errno::NOENT));
}
