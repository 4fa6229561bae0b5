//! The PortInfo attribute.

use vhca_abi::{
    command::{PortInfo, PortState},
    event::EventKind,
    ids::Lid,
};
use vhca_wire::{Mtu, mac_of};

use crate::{
    Port, Speed,
    mad::{Field, Refusal, valid_if},
    partitions::ENFORCEMENT,
};

const M_KEY: Field = Field(0, 64);
const PREFIX: Field = Field(64, 64);
const LID: Field = Field(128, 16);
const SM_LID: Field = Field(144, 16);
const CAPABILITIES: Field = Field(160, 32);
const M_KEY_LEASE: Field = Field(208, 16);
const LOCAL_PORT: Field = Field(224, 8);
const STATE: Field = Field(260, 4);
const PHYSICAL_STATE: Field = Field(264, 4);
const LINK_DOWN_STATE: Field = Field(268, 4);
const M_KEY_PROTECTION: Field = Field(272, 2);
const LMC: Field = Field(277, 3);
const NEIGHBOUR_MTU: Field = Field(288, 4);
const SM_SERVICE_LEVEL: Field = Field(292, 4);
const MTU: Field = Field(332, 4);
const M_KEY_VIOLATIONS: Field = Field(352, 16);
const PKEY_VIOLATIONS: Field = Field(368, 16);
const QKEY_VIOLATIONS: Field = Field(384, 16);
const GUIDS: Field = Field(400, 8);
const REREGISTER: Field = Field(408, 1);
const SUBNET_TIMEOUT: Field = Field(411, 5);
const RESPONSE_TIME: Field = Field(419, 5);
const PHYSICAL_ERROR_THRESHOLD: Field = Field(424, 4);
const OVERRUN_THRESHOLD: Field = Field(428, 4);
const CAPABILITIES_2: Field = Field(480, 16);

const POLLING: u8 = 2;
const DISABLED: u8 = 3;
const LINK_UP: u8 = 5;

/// Traps, SL mapping, a system image GUID, extended speeds, notices of capabilities, and client
/// reregistration.
const OWN_CAPABILITIES: u32 = (1 << 3) | (1 << 6) | (1 << 11) | (1 << 14) | (1 << 22) | (1 << 25);
const HAS_CAPABILITIES_2: u32 = 1 << 15;
/// The bits of the second mask for 2X, HDR, NDR, the second field of extended speeds, and XDR.
const NEWER_LINKS: u16 = (1 << 4) | (1 << 5) | (1 << 10) | (1 << 11) | (1 << 12);
/// IsSM, IsSMDisabled, and the management classes that software can serve.
const SOFTWARE_CAPABILITIES: u32 = (1 << 1) | (1 << 10) | (0b1_1011 << 16) | (1 << 23);
/// An answer takes at most 4.096 µs times 2 to this power, since the host may be busy.
pub(crate) const RESPONSE_EXPONENT: u8 = 18;

impl Port {
    /// Returns what `QUERY_PORT` reports on InfiniBand.
    pub fn describe(&self) -> PortInfo {
        PortInfo {
            gid: self.gid().0,
            pkeys: self.pkeys,
            capabilities: OWN_CAPABILITIES | HAS_CAPABILITIES_2 | self.capabilities,
            lid: self.lid,
            sm_lid: Lid(SM_LID.get(&self.info) as u16),
            pkey_violations: self.pkey_violations,
            qkey_violations: self.qkey_violations,
            lmc: self.lmc,
            sm_service_level: SM_SERVICE_LEVEL.get(&self.info) as u8,
            subnet_timeout: SUBNET_TIMEOUT.get(&self.info) as u8,
            physical_state: match self.state {
                _ if self.disabled || !self.netdev.is_up => DISABLED,
                PortState::DOWN => POLLING,
                _ => LINK_UP,
            },
            state: self.reported_state(),
            mtu: NEIGHBOUR_MTU.get(&self.info) as u8,
            width: self.link.width.bit(),
            speed: self.link.speed.min(Speed::Ndr).bit() as u8,
            extended_speed: self.link.speed.bit(),
            vl_cap: self.lane_capability(),
            ..PortInfo::default()
        }
    }

    /// Returns what `QUERY_PORT` reports on Ethernet, where no subnet manager sets anything.
    pub fn describe_on_ethernet(&self) -> PortInfo {
        let PortInfo {
            pkeys,
            pkey_violations,
            qkey_violations,
            physical_state,
            state,
            width,
            speed,
            extended_speed,
            ..
        } = self.describe();
        PortInfo {
            pkeys,
            capabilities: self.capabilities,
            pkey_violations,
            qkey_violations,
            physical_state,
            state,
            mtu: self.netdev.mtu.code(),
            width,
            speed,
            extended_speed,
            mac: mac_of(self.lid),
            ..PortInfo::default()
        }
    }

    /// Changes the capabilities that stand for software. Returns false if another is named.
    pub(crate) fn change_capabilities(&mut self, set: u32, clear: u32) -> bool {
        let allowed = (set | clear) & !SOFTWARE_CAPABILITIES == 0;
        if allowed {
            self.capabilities = (self.capabilities | set) & !clear;
        }
        allowed
    }

    /// Clears all the capabilities that stand for software.
    pub fn clear_capabilities(&mut self) {
        self.capabilities = 0;
    }

    pub(crate) fn reset_info(&mut self) {
        for field in [NEIGHBOUR_MTU, MTU] {
            field.set(&mut self.info, Mtu::MAX.code());
        }
        self.reset_lane_info();
        GUIDS.set(&mut self.info, 1u8);
        PHYSICAL_ERROR_THRESHOLD.saturate(&mut self.info, u64::MAX);
        LINK_DOWN_STATE.set(&mut self.info, POLLING);
        RESPONSE_TIME.set(&mut self.info, RESPONSE_EXPONENT);
    }

    pub(crate) fn physical_error_threshold(&self) -> u64 {
        PHYSICAL_ERROR_THRESHOLD.get(&self.info)
    }

    pub(crate) fn m_key(&self) -> u64 {
        M_KEY.get(&self.info)
    }

    /// Checks a request's M_Key. `Some(true)` means that the response must hide the M_Key, and
    /// `None` that the request is dropped.
    pub(crate) fn check_m_key(&mut self, m_key: u64, is_set: bool) -> Option<bool> {
        let own = self.m_key();
        let protection = M_KEY_PROTECTION.get(&self.info);
        if own == 0 || own == m_key {
            return Some(false);
        }
        if !is_set && protection < 2 {
            return Some(protection == 1);
        }
        let violations = M_KEY_VIOLATIONS.get(&self.info) + 1;
        M_KEY_VIOLATIONS.saturate(&mut self.info, violations);
        None
    }

    pub(crate) fn read_info(&self, local_port: u8, hide_m_key: bool, data: &mut [u8]) {
        let info = self.describe();
        data.copy_from_slice(&self.info);
        if hide_m_key {
            M_KEY.set(data, 0u8);
        }
        PREFIX.set(data, self.prefix);
        LID.set(data, info.lid.0);
        CAPABILITIES.set(data, info.capabilities);
        CAPABILITIES_2.set(data, NEWER_LINKS);
        PKEY_VIOLATIONS.set(data, info.pkey_violations);
        QKEY_VIOLATIONS.set(data, info.qkey_violations);
        LMC.set(data, info.lmc);
        STATE.set(data, info.state.0);
        LOCAL_PORT.set(data, local_port);
        PHYSICAL_STATE.set(data, info.physical_state);
        self.read_link_info(data);
    }

    /// Changes everything or nothing.
    pub(crate) fn write_info(&mut self, has_addresses: bool, data: &[u8]) -> Result<(), Refusal> {
        let state = PortState(STATE.get(data) as u8);
        let physical = PHYSICAL_STATE.get(data) as u8;
        let lid = Lid(LID.get(data) as u16);
        let mtu = NEIGHBOUR_MTU.get(data) as u8;
        valid_if(match state {
            PortState(0) | PortState::DOWN => true,
            PortState::ARMED => self.state == PortState::INIT,
            PortState::ACTIVE => self.state == PortState::ARMED,
            _ => false,
        })?;
        valid_if(matches!(physical, 0 | POLLING | DISABLED) && mtu <= Mtu::MAX.code())?;
        Self::check_lane_info(data)?;
        if has_addresses {
            valid_if(lid.0 < Lid::FIRST_MULTICAST.0)?;
            self.write_addresses(lid, data);
        } else {
            self.keep(data, &ENFORCEMENT);
        }
        self.enabled = self.enabled_by(data);
        self.write_lane_info(data);
        if mtu != 0 {
            NEIGHBOUR_MTU.set(&mut self.info, mtu);
        }
        self.keep(data, &[PHYSICAL_ERROR_THRESHOLD, OVERRUN_THRESHOLD]);
        if physical != 0 {
            self.disabled = physical == DISABLED;
        }
        if physical != 0 || state == PortState::DOWN {
            self.retraining = true;
        } else if state.0 != 0 {
            self.enter(state);
        }
        Ok(())
    }

    fn write_addresses(&mut self, lid: Lid, data: &[u8]) {
        let before = self.describe();
        self.lid = lid;
        self.lmc = LMC.get(data) as u8;
        self.prefix = PREFIX.get(data);
        self.keep(
            data,
            &[M_KEY, M_KEY_LEASE, M_KEY_PROTECTION, SM_LID, SM_SERVICE_LEVEL, SUBNET_TIMEOUT],
        );
        // These counters can only be cleared.
        for (field, count) in [
            (PKEY_VIOLATIONS, &mut self.pkey_violations),
            (QKEY_VIOLATIONS, &mut self.qkey_violations),
        ] {
            *count = if field.get(data) == 0 { 0 } else { *count };
        }
        if M_KEY_VIOLATIONS.get(data) == 0 {
            self.keep(data, &[M_KEY_VIOLATIONS]);
        }
        let after = self.describe();
        let changes = [
            (EventKind::LID_CHANGE, (before.lid, before.lmc) != (after.lid, after.lmc)),
            (EventKind::GID_CHANGE, before.gid != after.gid),
            (
                EventKind::SM_CHANGE,
                (before.sm_lid, before.sm_service_level) != (after.sm_lid, after.sm_service_level),
            ),
            (EventKind::REREGISTER, REREGISTER.get(data) == 1),
        ];
        changes.into_iter().filter(|change| change.1).for_each(|change| self.report(change.0));
    }

    pub(crate) fn keep(&mut self, data: &[u8], fields: &[Field]) {
        fields.iter().for_each(|field| field.set(&mut self.info, field.get(data)));
    }
}
