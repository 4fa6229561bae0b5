//! Automatic path migration (APM). The MigReq bit of each packet tells a QP its peer's state.

use vhca_abi::{
    event::EventKind,
    qp::{Migration, Path, QpAttributes, QpState},
};
use vhca_wire::Headers;

use super::qp::Qp;
use crate::observe::{DropCause, Event};

impl Qp<'_, '_> {
    /// Acts on the MigReq bit of a packet for a QP that has an alternate path.
    #[cold]
    pub(super) fn follow_migration(
        &mut self,
        port: u8,
        headers: &Headers,
    ) -> Result<(), DropCause> {
        let attributes = self.context.attributes;
        let is_on = |own_port, path: Path| {
            self.context.is_connected() && port == own_port && self.is_from(headers, &path)
        };
        match (attributes.migration, headers.bth.migrated) {
            (Migration::REARM, false)
                if attributes.state != QpState::RTR && is_on(attributes.port, attributes.path) =>
            {
                self.context.attributes.migration = Migration::ARMED;
            }
            (Migration::ARMED, true)
                if is_on(attributes.alternate_port, attributes.alternate_path) =>
            {
                self.migrate()
            }
            (Migration::ARMED, true) if self.context.is_connected() => {
                self.raise(EventKind::PATH_MIGRATION_ERROR);
                return Err(DropCause::Misaddressed);
            }
            _ => {}
        }
        Ok(())
    }

    /// Makes the alternate path the primary one, and leaves the QP with no alternate.
    #[cold]
    pub(super) fn migrate(&mut self) {
        let old = self.context.attributes;
        self.context.attributes = QpAttributes {
            path: old.alternate_path,
            port: old.alternate_port,
            pkey_index: old.alternate_pkey_index,
            timeout: old.alternate_timeout,
            migration: Migration::MIGRATED,
            alternate_port: 0,
            ..old
        };
        self.context.requester.retries = 0;
        let QpAttributes { port, path, .. } = self.context.attributes;
        self.env.emit(Event::PathMigrated { qp: self.number, port, lid: path.lid });
        self.raise(EventKind::PATH_MIGRATED);
    }
}
