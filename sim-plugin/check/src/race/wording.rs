//! A race, in words.

use simrun_events::findings::{Frame, Kind, Other, RawFinding, SourcePlace, Stack};

use super::{Actor, Race, Role, Touch};
use crate::wording::names;

pub fn describe(race: Race) -> RawFinding {
    let Race(mut parties) = race;
    // The same party comes first whichever ran first: the host, or else a statement that reads.
    parties.sort_by_key(|(actor, touch)| {
        (
            touch.role != Role::Host,
            touch.role != Role::Kernel,
            touch.run.is_write(),
            std::cmp::Reverse(site(actor).map(|it| it.line)),
        )
    });
    let [(actor, touch), (other_actor, other_touch)] = parties;
    let variable =
        touch.variable.as_ref().or(other_touch.variable.as_ref()).map(|it| (**it).clone());
    let name = names(variable.as_ref()).0;
    let help = match touch.role {
        Role::Host => "wait for the construct first, with `taskwait` or a `depend` clause on both",
        _ => "order the two with `depend` clauses, or put a `taskwait` between them",
    };
    let message = format!(
        "{} {name}, and nothing orders that with another construct's use of it",
        act(&touch)
    );
    let message =
        if touch.role == Role::Host { message.replace("another", "a nowait") } else { message };
    let other = Other {
        label: format!("{} {name}", act(&other_touch)),
        stack: stack(&other_touch),
        construct: site(&other_actor),
    };
    RawFinding {
        stack: stack(&touch),
        construct: site(&actor),
        device: device(&actor).or(device(&other_actor)),
        variable,
        other: Some(other),
        help: Some(help.into()),
        ..RawFinding::new(Kind::Race, message)
    }
}

fn act(touch: &Touch) -> &'static str {
    match (touch.role, touch.run.is_write()) {
        (Role::Host, false) => "the host reads",
        (Role::Host, true) => "the host writes",
        (Role::Kernel, false) => "a kernel reads",
        (Role::Kernel, true) => "a kernel writes",
        (Role::Closing, _) => "the end of a data region copies back",
        (_, false) => "a copy reads",
        (_, true) => "a copy writes",
    }
}

fn site(actor: &Actor) -> Option<SourcePlace> {
    match actor {
        Actor::Construct { site, .. } => site.clone(),
        Actor::Host => None,
    }
}

fn device(actor: &Actor) -> Option<u32> {
    match actor {
        Actor::Construct { device, .. } => Some(*device),
        Actor::Host => None,
    }
}

fn stack(touch: &Touch) -> Vec<Frame> {
    let instruction = touch.run.caller.wrapping_sub(1);
    match touch.role {
        Role::Host => Stack::of_instruction(instruction),
        Role::Kernel => vec![Frame::in_some_image(instruction)],
        _ => vec![],
    }
}
