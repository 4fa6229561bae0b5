//! The root and the shared folder, as the guests see them.

use std::{
    fs,
    os::unix::fs::{MetadataExt, symlink},
    path::Path,
};

use libtest_mimic::Trial;

use crate::{
    cluster::{Cluster, USUAL_CACHE, guest_programs, trial},
    command_line::{folder, run},
    host::{assert_failed, eventually, succeeded, within},
    slow, trials,
};

/// These share the usual cluster of two nodes.
pub fn shared_trials() -> Vec<Trial> {
    vec![
        trial(USUAL_CACHE, "files::first_logins_at_once_print_no_warning", first_logins),
        trial(USUAL_CACHE, "files::locks_hold_across_nodes", locks_hold),
        trial(USUAL_CACHE, "files::two_nodes_stores_to_one_mapped_page_are_kept", |cluster| {
            let script =
                "ssh node1 ./check-files store 1 & ./check-files store 0; wait $!; head -c 2 page";
            assert_eq!(cluster.sh(script), "01");
        }),
        trial(USUAL_CACHE, "files::a_signal_ends_a_wait_for_a_lock", a_signal_ends_a_wait),
        trial(USUAL_CACHE, "files::ordinary_operations_reach_the_host", ordinary_operations),
    ]
}

pub fn trials() -> Vec<Trial> {
    let usual = trials!("files": a_guest_reaches_only_what_is_shared_and_needs_few_descriptors);
    let rare = trials!("files": submounts_and_the_users_groups_carry_over, an_update_that_is_lost_between_mappings_fails_the_run);
    crate::on_one_core(usual).into_iter().chain(slow(rare)).collect()
}

fn first_logins(cluster: &Cluster) {
    // The later rounds find the claim of a master that is gone or is still exiting.
    let script = "for _ in 1 2 3; do
            ssh -O exit node0 2>/dev/null || true
            for _ in 1 2 3; do ssh node0 true & done; wait
        done
        ssh -O check node0 2>/dev/null";
    assert_eq!(cluster.sh(script), "");
}

fn locks_hold(cluster: &Cluster) {
    let script = "for kind in flock fcntl; do
            ssh node1 ./check-files count $kind & ./check-files count $kind; wait $!; cat $kind
        done";
    assert_eq!(cluster.sh(script), "400\n400\n");
}

fn a_signal_ends_a_wait(cluster: &Cluster) {
    let held = fs::File::create(cluster.folder.path().join("held")).unwrap();
    held.lock().unwrap();
    let script = "flock --timeout 0.3 held true || echo $?
        timeout --foreground --signal KILL 1 flock held true || echo $?
        flock held touch got &";
    assert_eq!(cluster.sh(script), "1\n137\n");
    drop(held);
    eventually("the guest has the lock", || cluster.folder.path().join("got").exists());
}

fn ordinary_operations(cluster: &Cluster) {
    let script = "mkdir -p tree/many; cd tree; for n in {1..150}; do : >many/file-with-a-long-name-$n; done
        head -c 3M /dev/urandom >/tmp/data; cp /tmp/data big; cmp big /tmp/data
        cp /usr/bin/true program; ./program; ln program hard; ln -s program soft; mkfifo fifo
        echo text >old; mv old new; truncate -s 2 new; chmod 600 new; touch -d @1000000000 new
        fallocate -l 1M room; sync room .; rm room; exec 7<>gone; rm gone; echo still >&7; cat /dev/fd/7
        cp -a . /tmp/copy; diff -r --no-dereference -x fifo . /tmp/copy; ls many | wc -l; rm -r many /tmp/{copy,data}";
    assert_eq!(cluster.sh(script), "still\n150\n");
    let tree = cluster.folder.path().join("tree");
    let new = tree.join("new").metadata().unwrap();
    assert_eq!((new.len(), new.mode() & 0o7777, new.mtime()), (2, 0o600, 1_000_000_000));
    assert_eq!(tree.join("hard").metadata().unwrap().nlink(), 2);
    assert_eq!(fs::read_link(tree.join("soft")).unwrap(), Path::new("program"));
    assert_eq!(fs::read_dir(tree).unwrap().count(), 6);
}

/// The shared folder here holds the cluster's own folder, and the path to the set-up.
fn a_guest_reaches_only_what_is_shared_and_needs_few_descriptors() {
    let [shared, outside] = [folder(), folder()];
    let path = |name| shared.path().join(name);
    for name in ["out", "tmp", "links"] {
        fs::create_dir(path(name)).unwrap();
    }
    symlink(crate::host::cache(), path("links/cache")).unwrap();
    let script = r#"echo text >file; chmod 6755 file; ! mknod null c 1 3 || exit 1
        mv out old; ln -s "$0" out; ls -A tmp
        ! mv links moved || exit 2; ! rm links/cache || exit 3; ! mv tmp moved || exit 4
        find /usr/lib/modules -size +0 | wc -l >found; ibv_devinfo >/dev/null"#;
    let mut command = run(shared.path(), "--sm none --stats out/stats.json", script);
    command.arg(outside.path()).env("TMPDIR", path("tmp")).env("VHCA_CACHE", path("links/cache"));
    let mut command = within(&["sh", "-c", "ulimit -n 512; exec \"$@\"", "sh"], &command);
    assert_eq!(succeeded(command.output().unwrap()), "");
    assert!(fs::read_to_string(path("found")).unwrap().trim().parse::<u32>().unwrap() > 2048);
    assert_eq!(path("file").metadata().unwrap().mode() & 0o7777, 0o755);
    assert!(path("old/stats.json").exists() && !path("null").exists());
    assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
}

fn an_update_that_is_lost_between_mappings_fails_the_run() {
    let script = "ssh node1 ./check-files store 7 & ./check-files store 7; wait $!";
    let output = run(guest_programs().path(), "--nodes 2 --sm none", script).output().unwrap();
    assert_failed(output, 125, &["an update is lost", "byte 7 of /"]);
}

/// This needs root, to mount and to choose groups.
fn submounts_and_the_users_groups_carry_over() {
    let folder = folder();
    let prepare = r#"for name in one two; do mount --mkdir -t tmpfs $name $name; echo $name >$name/file; done
        test $(stat -c %i one/file) = $(stat -c %i two/file)
        mkdir team; chown 4241:4242 team; chmod 770 team; cp one/file secret; chown 4241 secret; chmod 600 secret
        exec setpriv --groups 4242 --bounding-set -dac_override,-dac_read_search "$@""#;
    let script = "! cmp -s one/file two/file || exit 1; ! cat secret || exit 2; touch team/made";
    let command = run(folder.path(), "--sm none", script);
    succeeded(
        within(&["unshare", "--mount", "sh", "-ec", prepare, "sh"], &command).output().unwrap(),
    );
    assert!(folder.path().join("team/made").exists());
}
