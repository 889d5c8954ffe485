//! One way in for probes: a source address and a link to arrive on.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::device::Device;
use crate::datapath::node::Aim;
use crate::kernel::net::Answer;
use crate::kernel::net::packet::{self, Flow, Segment};
use crate::rules::Syn;

const OWN_PORTS: RangeInclusive<u16> = 33000..=60999;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Way {
    /// Arrive on our own device, even where the uplink would take the packet.
    pub direct: bool,
}

pub struct Door {
    device: Rc<Device>,
    source: IpAddr,
    uplink: u32,
    /// Set where frames are redirected to the uplink.
    sender: Option<[u8; 6]>,
}

impl Door {
    pub(super) fn open(device: Rc<Device>, aim: &Aim, way: Way) -> io::Result<Self> {
        let source = device.source(aim)?;
        let sender = (!way.direct && !aim.strict).then(|| device.sender(aim.uplink).ok()).flatten();
        Ok(Self { device, source, uplink: aim.uplink, sender })
    }

    pub fn as_uplink(&self) -> bool {
        self.sender.is_some()
    }

    /// The link that replies leave by.
    pub fn link(&self) -> u32 {
        self.device.index
    }

    pub fn source(&self) -> IpAddr {
        self.source
    }

    pub fn flow(&self, target: SocketAddr) -> Flow {
        let count = self.device.sent.replace(self.device.sent.get().wrapping_add(1));
        let port = OWN_PORTS.start() + (count % OWN_PORTS.len() as u32) as u16;
        Flow { source: SocketAddr::new(self.source, port), target, sequence: count.wrapping_mul(0x9e37_79b1) }
    }

    /// The probe as the rules see it.
    pub fn syn(&self, flow: Flow) -> Syn {
        let interface = if self.as_uplink() { self.uplink } else { self.device.index };
        Syn { source: flow.source, destination: flow.target, interface, uplink: self.uplink }
    }

    pub async fn probe(&self, flow: Flow, patience: Duration) -> io::Result<Answer> {
        let (tell, mut told) = oneshot::channel();
        self.device.waiting.borrow_mut().insert(flow, tell);
        let mut open = Open { door: self, flow, answer: Answer::Silent };
        self.send(flow, Segment::Syn)?;
        let answer = timeout(patience, &mut told).await.map(Result::ok).unwrap_or_else(|_| {
            self.device.catch_up();
            told.try_recv().ok()
        });
        open.answer = answer.unwrap_or_default();
        Ok(open.answer)
    }

    fn send(&self, flow: Flow, segment: Segment) -> io::Result<()> {
        let mac = self.device.mac();
        let frame = packet::build(self.sender.unwrap_or([0x02, b'n', b'g', 0xff, 0, 0]), mac, flow, segment);
        self.device.tap.send(&frame.ok_or(io::ErrorKind::InvalidInput)?)
    }
}

/// Resets the flow, so that neither the server nor conntrack keeps it and no reply comes later.
struct Open<'a> {
    door: &'a Door,
    flow: Flow,
    answer: Answer,
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        let device = &self.door.device;
        let answered = device.waiting.borrow_mut().remove(&self.flow).is_none();
        // A reset that conntrack knows nothing of is not translated, and to a foreign address it would be forwarded.
        if self.answer != Answer::Refused && (answered || device.net.is_local(self.flow.target.ip())) {
            let _ = self.door.send(self.flow, Segment::Reset);
        }
    }
}
