//! Every block of `Documentation/recipes.md`: MPI, the libraries under it, and storage.

use std::{fmt::Display, fs, path::Path};

use libtest_mimic::Trial;

use crate::{
    cluster::{Cluster, Shape, count},
    host::{TOP, succeeded, vhca},
};

const RECIPES: &str = include_str!("../../Documentation/recipes.md");
/// MPI runs on UCX too, and NVMe over Fabrics uses the same verbs as the other storage clients.
const SLOW: [&str; 4] = ["UCX", "NFS", "SRP", "iSER"];
const DATA_BYTES: u64 = 8 << 20;

pub fn trials() -> Vec<Trial> {
    let recipes = sections().map(|(title, blocks)| {
        Shape::new("recipes", "--nodes 3")
            .trial(title, move |cluster| follow(cluster, title, &blocks))
            .with_ignored_flag(SLOW.contains(&title))
    });
    recipes.collect()
}

/// Each recipe's title and blocks.
pub fn sections() -> impl Iterator<Item = (&'static str, Vec<&'static str>)> {
    RECIPES.split("\n## ").skip(1).map(|section| {
        let blocks =
            section.split("```sh\n").skip(1).map(|block| block.split_once("```").unwrap().0);
        (section.lines().next().unwrap(), blocks.collect())
    })
}

pub fn follow(cluster: &Cluster, title: &str, blocks: &[&str]) {
    let carried = |cluster: &Cluster| {
        let counters = cluster.counters();
        count(&counters, "port.bytes_sent") + count(&counters, "port.bytes_received")
    };
    let over_ipoib = || -> u64 {
        let bytes = cluster.sh("cat /sys/class/net/ib0/statistics/[rt]x_bytes");
        bytes.lines().map(|line| line.parse::<u64>().unwrap()).sum()
    };
    let before = (carried(cluster), over_ipoib());
    let least = match (title, blocks) {
        ("MPI", [run]) => {
            build_mpi_check(cluster.folder.path());
            assert_eq!(cluster.sh(run), "3 ranks intact\n");
            // Three steps each move 4 MiB out of a rank, and as much into it.
            24 << 20
        }
        (_, [run]) => {
            cluster.sh(run);
            if title == "The connection manager" { 1000 } else { 10 * 65536 }
        }
        (_, [_, _, _]) => {
            let place = match title {
                "NFS" => "/mnt/file",
                "NVMe over Fabrics" => "/dev/nvme0n1",
                _ => "/dev/sda",
            };
            cluster.sh(&write_and_read_back(blocks, place));
            if title == "iSER" {
                cluster.forgive_report(&["sync DMA memory it has not allocated", "[ib_isert]"]);
            }
            2 * DATA_BYTES
        }
        _ => panic!("{title} has {} blocks", blocks.len()),
    };
    let all = carried(cluster) - before.0;
    let tcp = over_ipoib() - before.1;
    assert!(all >= least + tcp, "the HCA carried {all} bytes, {tcp} of them for IPoIB");
}

pub fn build_mpi_check(folder: &Path) {
    fs::copy(format!("{TOP}/tests/guest/mpi/check-mpi.c"), folder.join("check-mpi.c")).unwrap();
    let build = "build -- mpicc -O2 -Wall -Wextra -Werror -o check-mpi check-mpi.c";
    succeeded(vhca(folder, build).output().unwrap());
}

/// A script that uses the storage of a recipe, which appears at `place`.
pub fn write_and_read_back(blocks: &[impl Display], place: &str) -> String {
    let [serve, connect, disconnect] = blocks else { panic!("{} blocks", blocks.len()) };
    format!(
        "{serve}{connect}head -c {DATA_BYTES} /dev/urandom | tee {place} | sha256sum >sum; sync {place}
        {disconnect}{connect}head -c {DATA_BYTES} {place} | sha256sum | cmp - sum
        {disconnect}"
    )
}
