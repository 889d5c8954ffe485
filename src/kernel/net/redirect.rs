//! Traffic control on our own device: makes a frame arrive as if on another link.

use std::io;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::{
    DelQueueDiscipline, GetTrafficFilter, NewQueueDiscipline, NewTrafficFilter,
};
use netlink_packet_route::tc::{
    TcAction, TcActionAttribute, TcActionMirror, TcActionMirrorOption, TcActionOption, TcActionType, TcAttribute,
    TcFilterU32, TcFilterU32Option, TcHandle, TcMessage, TcMirror, TcMirrorActionType, TcOption, TcU32Key,
    TcU32Selector, TcU32SelectorFlags,
};

use super::Net;

const QDISC: TcHandle = TcHandle { major: 0xffff, minor: 0 };
/// Where a frame's source address starts, counted from its IP header.
const SOURCE_MAC: i32 = -8;

pub struct Redirects<'a>(pub(super) &'a Net);

impl Redirects<'_> {
    /// Gives the link an ingress qdisc with no filters.
    pub fn reset(&self, link: u32) -> io::Result<()> {
        let mut message = TcMessage::with_index(link as i32);
        message.header.parent = TcHandle::INGRESS;
        let _ = self.0.change(DelQueueDiscipline(message.clone()), 0);
        message.header.handle = QDISC;
        message.attributes.push(TcAttribute::Kind("ingress".into()));
        self.0.change(NewQueueDiscipline(message), NLM_F_CREATE | NLM_F_EXCL)
    }

    /// Frames on `link` whose source address starts like `sender` arrive on `target` instead.
    pub fn add(&self, link: u32, sender: [u8; 6], target: u32) -> io::Result<()> {
        let mut key = TcU32Key::default();
        (key.off, key.mask) = (SOURCE_MAC, u32::MAX);
        key.val = u32::from_be_bytes([sender[0], sender[1], sender[2], sender[3]]);
        let mut selector = TcU32Selector::default();
        (selector.flags, selector.nkeys, selector.keys) = (TcU32SelectorFlags::Terminal, 1, vec![key]);

        let mut mirror = TcMirror::default();
        mirror.generic.action = TcActionType::Stolen;
        (mirror.eaction, mirror.ifindex) = (TcMirrorActionType::IngressRedir, target);
        let mut action = TcAction::default();
        action.attributes = vec![
            TcActionAttribute::Kind(TcActionMirror::KIND.into()),
            TcActionAttribute::Options(vec![TcActionOption::Mirror(TcActionMirrorOption::Parms(mirror))]),
        ];

        let mut message = filters(link);
        // Priority 1, every protocol.
        message.header.info = 1 << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
        let options = [TcFilterU32Option::Selector(selector), TcFilterU32Option::Action(vec![action])];
        message.attributes =
            vec![TcAttribute::Kind(TcFilterU32::KIND.into()), TcAttribute::Options(options.map(TcOption::U32).into())];
        self.0.change(NewTrafficFilter(message), NLM_F_CREATE | NLM_F_EXCL)
    }

    pub fn count(&self, link: u32) -> io::Result<usize> {
        let mut count = 0;
        // u32 also lists itself and its hash table, with node number 0.
        self.0.dump(GetTrafficFilter(filters(link)), |reply| {
            count += usize::from(matches!(reply, NewTrafficFilter(filter) if filter.header.handle.minor & 0xfff != 0));
        })?;
        Ok(count)
    }
}

fn filters(link: u32) -> TcMessage {
    let mut message = TcMessage::with_index(link as i32);
    message.header.parent = QDISC;
    message
}
