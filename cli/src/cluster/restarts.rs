//! Nodes that lose their power or reboot, and join the cluster again.

use std::fs::{self, File};

use anyhow::{Context, Result};

use super::{
    Cluster, checkpoint,
    node::{Node, Restart},
};
use crate::{process::Process, progress::say};

impl Cluster {
    /// Fails if a node has died. A node that has crashed or rebooted is started again, once it has power.
    pub(super) fn tend_nodes(&mut self) -> Result<()> {
        for number in self.plan.device.topology.own_nodes() {
            match self.nodes.binary_search_by_key(&number, |node| node.number) {
                Ok(index) => self.tend_node(index)?,
                Err(index) if self.power.switch_on(number) => self.start_again(index, number)?,
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn tend_node(&mut self, index: usize) -> Result<()> {
        let node = &mut self.nodes[index];
        let number = node.number;
        match node.check() {
            Ok(()) if node.is_ready && !node.has_joined => self.join(index),
            Err(error) if error.is::<Restart>() => {
                if number == 0 && !self.plan.is_kept {
                    return Err(error).context("the command has lost its node");
                }
                say(error);
                self.login().mark_down(number)?;
                self.nodes.remove(index);
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn start_again(&mut self, index: usize, number: u8) -> Result<()> {
        let checkpoint = checkpoint::find(&self.plan, &self.folder)?;
        let node =
            Node::start(&self.plan, &self.folder, &self.power, number, checkpoint.as_deref());
        self.nodes.insert(index, node.with_context(|| format!("cannot start node{number} again"))?);
        Ok(())
    }

    /// Lets others log in to a node that has booted.
    fn join(&mut self, index: usize) -> Result<()> {
        let (login, node) = (self.login(), &mut self.nodes[index]);
        node.has_joined = true;
        for file in login.leftovers(node.number) {
            fs::remove_file(file).ok();
        }
        if self.plan.is_kept {
            let log =
                File::create(self.folder.path().join(format!("node{}.master.log", node.number)))?;
            node.master = Some(Process::background(&mut login.master(node.number)?, &log)?);
        }
        self.power.note_ready(node.number);
        Ok(())
    }
}
