//! The C interface, as `scripts/install` puts it in place.

use std::{fs, path::Path, sync::LazyLock};

use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::host::{Stopping, TOP, assert_failed, eventually, install, script, succeeded, vhca};

const INSTALLED: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/installed");
const COMPILE: &str =
    "export PKG_CONFIG_PATH=lib/pkgconfig; compile() { gcc -O2 -Wall -Wextra -Werror \"$@\"; }";
/// libvfio-user has no package of its own.
const BUILD_LIBVFIO_USER: &str = "
    tar -xf qemu_*.orig.tar.* --wildcards '*/subprojects/libvfio-user/*' --strip-components=2
    cd libvfio-user
    gcc -O2 -w -D_GNU_SOURCE -Iinclude -I/usr/include/json-c -c $(ls lib/*.c | grep -v tran_pipe)";

static PREFIX: LazyLock<&Path> = LazyLock::new(|| {
    fs::remove_dir_all(INSTALLED).ok();
    succeeded(script("install").arg(INSTALLED).output().unwrap());
    Path::new(INSTALLED)
});

pub fn trials() -> Vec<Trial> {
    let usual = crate::trials!("library": a_program_drives_it_and_is_refused_bad_input);
    let rare = crate::trials!("library": perftest_runs_through_libvfio_user);
    usual.into_iter().chain(crate::slow(rare)).collect()
}

fn build(script: &str) {
    let script = format!("{COMPILE}\n{script}");
    succeeded(vhca(&PREFIX, "build -- sh -ec").arg(script).output().unwrap());
}

fn a_program_drives_it_and_is_refused_bad_input() {
    fs::copy(format!("{TOP}/tests/library/check.c"), PREFIX.join("check.c")).unwrap();
    build(
        "compile -o shared check.c $(pkg-config --cflags --libs vhca)
        LD_LIBRARY_PATH=lib ./shared
        compile -o static check.c $(pkg-config --cflags --libs --static vhca | sed s/-lvhca/-l:libvhca.a/)
        ./static",
    );
}

fn perftest_runs_through_libvfio_user() {
    crate::cluster::shut_down();
    install("libjson-c-dev");
    let download = "build --host-network -- apt-get source --tar-only --download-only qemu";
    succeeded(vhca(&PREFIX, download).output().unwrap());
    build(BUILD_LIBVFIO_USER);
    build(
        "compile -o server share/doc/vhca/examples/vfio-user-server.c -Ilibvfio-user/include libvfio-user/*.o \
            -ljson-c $(pkg-config --cflags --libs vhca)
        LD_LIBRARY_PATH=lib ./server socket &
        timeout 60 sh -c 'until test -S socket; do sleep 0.1; done'
        kill $!; wait $!; test ! -e socket",
    );

    let folder = TempDir::new().unwrap();
    for file in ["server", "lib/libvhca.so.1"] {
        fs::copy(PREFIX.join(file), folder.path().join(file.trim_start_matches("lib/"))).unwrap();
    }
    let serve = "build -- env LD_LIBRARY_PATH=. ./server a b";
    let _server = Stopping(vhca(folder.path(), serve).spawn().unwrap());
    eventually("it serves", || folder.path().join("b").exists());
    let run = |options: &str| {
        let mut command =
            vhca(folder.path(), &format!("run --timeout 5m --memory 1G {options} -- sh -ec"));
        // libvfio-user takes 16 maps, and an IOMMU makes one for each page.
        command.env_remove("VHCA_IOMMU").env_remove("VHCA_STRICT").env_remove("VHCA_THREADS");
        command
    };
    assert_failed(run("--server a,b").arg("true").output().unwrap(), 2, &["a socket for each HCA"]);
    assert_failed(run("--server server").arg("true").output().unwrap(), 125, &["is not a socket"]);
    let perftest = "touch up
        for test in write_bw read_bw 'send_lat -e'; do vhca-pair node1 ib_$test -F -s 4096 -n 200; done
        until test -e asked; do sleep 0.1; done";
    let name = format!("--name test-{}-served", std::process::id());
    let mut cluster = run(&format!("{name} --nodes 2 --server a,b"));
    let mut cluster = Stopping(cluster.arg(perftest).spawn().unwrap());
    eventually("it is up", || folder.path().join("up").exists());
    let refusal = vhca(folder.path(), &format!("inspect {name} qps")).output().unwrap();
    assert_failed(refusal, 125, &["those of --server"]);
    fs::write(folder.path().join("asked"), "").unwrap();
    let printed = succeeded(cluster.output());
    let results =
        printed.lines().filter(|line| line.split_whitespace().take(2).eq(["4096", "200"]));
    assert_eq!(results.count(), 3, "{printed}");
}
