//! Saying why a command has failed.

use vhca_abi::command::*;
use zerocopy::FromBytes;

use crate::observe::Object;

/// Returns the command in `body`, with the names of its fields, for a trace.
pub fn describe_command(opcode: Opcode, body: &[u8]) -> String {
    let mut text = String::new();
    // Writing to a string cannot fail.
    opcode.describe(body, &mut text).ok();
    text
}

/// Returns the sentence for a command that has ended with `status`. Without a `cause`, it gives the
/// meaning of that status.
pub(super) fn explain(
    opcode: Opcode,
    body: &[u8],
    status: Status,
    cause: Option<String>,
) -> String {
    let outcome = match (status, status.errno()) {
        (Status::PENDING, _) => "the command hangs".into(),
        (_, Some(errno)) => format!("the command failed with errno {errno}"),
        _ => format!("the command failed with {}", status.name().unwrap_or_default()),
    };
    let cause = cause.unwrap_or_else(|| {
        let meaning =
            Status::CODES.iter().find(|code| code.1 == status.0).map_or("", |code| code.2);
        let mut letters = meaning.trim().trim_end_matches('.').chars();
        letters.next().into_iter().flat_map(char::to_lowercase).chain(letters).collect()
    });
    match subject(opcode, body) {
        Some(object) => format!("{outcome} for {object}: {cause}"),
        None => format!("{outcome}: {cause}"),
    }
}

fn subject(opcode: Opcode, body: &[u8]) -> Option<Object> {
    fn read<C: FromBytes>(body: &[u8]) -> Option<C> {
        Some(C::read_from_prefix(body).ok()?.0)
    }
    Some(match opcode {
        Opcode::OPEN_PAGE => Object::Uar(read::<OpenPage>(body)?.page.0),
        Opcode::CLOSE_PAGE => Object::Uar(read::<ClosePage>(body)?.page.0),
        Opcode::CREATE_KEY | Opcode::REPLACE_KEY => {
            Object::Mkey(read::<CreateKey>(body)?.key.index())
        }
        Opcode::CREATE_WINDOW => Object::Mkey(read::<CreateWindow>(body)?.key.index()),
        Opcode::DESTROY_KEY => Object::Mkey(read::<DestroyKey>(body)?.key.index()),
        Opcode::CREATE_CQ => Object::Cq(read::<CreateCq>(body)?.cq.0),
        Opcode::RESIZE_CQ => Object::Cq(read::<ResizeCq>(body)?.cq.0),
        Opcode::DESTROY_CQ => Object::Cq(read::<DestroyCq>(body)?.cq.0),
        Opcode::CREATE_QP => Object::Qp(read::<CreateQp>(body)?.qp.0),
        Opcode::MODIFY_QP => Object::Qp(read::<ModifyQp>(body)?.qp.0),
        Opcode::DESTROY_QP => Object::Qp(read::<DestroyQp>(body)?.qp.0),
        Opcode::ATTACH | Opcode::DETACH => Object::Qp(read::<Attach>(body)?.qp.0),
        Opcode::CREATE_SRQ => Object::Srq(read::<CreateSrq>(body)?.srq.0),
        Opcode::MODIFY_SRQ => Object::Srq(read::<ModifySrq>(body)?.srq.0),
        Opcode::DESTROY_SRQ => Object::Srq(read::<DestroySrq>(body)?.srq.0),
        _ => return None,
    })
}
