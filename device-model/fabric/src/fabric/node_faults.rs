//! The rules that crash or pause a node. The fabric has the links, and its owner has the CPUs.

use vhca_faults::{NodeFault, RuleError};

use super::Fabric;

/// Whether a node has a fault, and what will end it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outage {
    /// The node does not have the fault.
    #[default]
    None,
    /// The rule's `for=` will end the fault.
    ForATime,
    /// The fault lasts as long as its rule.
    UntilRemoved,
}

/// The owner of the guests.
pub trait NodeControl: Send {
    /// Begins or ends a fault of `node`. The fabric stands still meanwhile.
    fn set(&self, node: u8, fault: NodeFault, outage: Outage);

    /// The reason why `node` cannot have `fault`, if there is one.
    fn objection(&self, node: u8, fault: NodeFault) -> Option<&'static str>;
}

impl Fabric {
    /// Lets rules crash and pause the guests.
    pub fn control_nodes(&mut self, control: impl NodeControl + 'static) {
        self.node_control = Some(Box::new(control));
    }

    pub(super) fn check_node_fault(&self, node: u8, fault: NodeFault) -> Result<(), RuleError> {
        self.network.find_guest(node)?;
        let objection = match &self.node_control {
            Some(control) => control.objection(node, fault),
            None => Some("only the nodes of `vhca run` and `vhca up` can crash or pause"),
        };
        objection.map_or(Ok(()), |problem| Err(RuleError::new(format!("node{node}"), problem)))
    }

    pub(super) fn set_node_fault(&mut self, node: u8, fault: NodeFault, outage: Outage) {
        self.node_control.iter().for_each(|control| control.set(node, fault, outage));
        if fault == NodeFault::Crash {
            for node_index in self.network.find_guest(node).unwrap_or_default() {
                self.network.set_powered(node_index, outage == Outage::None);
            }
        }
    }
}
