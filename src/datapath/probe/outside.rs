//! Keeps the device in being, or says why there is none.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::device::Device;
use super::{Door, Way};
use crate::datapath::node::Aim;
use crate::health::Observation;
use crate::health::catalogue::checks::NO_PERMISSION;
use crate::health::catalogue::datapath::{OUTSIDE_PROBE_OFF, OUTSIDE_PROBE_UNAVAILABLE};
use crate::kernel::net::Net;

const RETRY: Duration = Duration::from_secs(3);

pub struct Outside {
    net: Rc<Net>,
    state: RefCell<State>,
    /// The task that reads the device, and keeps it open.
    listening: Cell<Option<JoinHandle<()>>>,
    /// Counts repairs. A probe that failed across one proves nothing.
    repairs: Cell<u64>,
}

enum State {
    Off,
    Failed(Observation, Instant),
    Running(Rc<Device>),
}

impl Outside {
    pub fn new(net: Rc<Net>) -> Self {
        Self { net, state: RefCell::new(State::Off), listening: Cell::new(None), repairs: Cell::new(0) }
    }

    pub fn repairs(&self) -> u64 {
        self.repairs.get()
    }

    /// Creates, mends or removes the device, as needed.
    pub fn maintain(&self, wanted: bool, aims: &[Aim]) {
        let mut state = self.state.borrow_mut();
        match &*state {
            _ if !wanted => {}
            State::Failed(_, at) if at.elapsed() < RETRY => return,
            State::Running(device) if device.is_intact() => return device.tidy(aims),
            State::Running(device) => {
                self.repairs.set(self.repairs() + 1);
                if device.reset().is_ok() {
                    return;
                }
            }
            State::Off | State::Failed(..) => {}
        }
        *state = State::Off;
        self.listening.take().inspect(JoinHandle::abort);
        if !wanted {
            return;
        }
        *state = match Device::create(self.net.clone()) {
            Ok(device) => {
                self.listening.set(Some(tokio::task::spawn_local(device.clone().listen())));
                State::Running(device)
            }
            Err(error) => State::Failed(unavailable(&error), Instant::now()),
        };
    }

    /// A way in for probes, or why there is none.
    pub fn door(&self, aim: &Aim, way: Way) -> Result<Door, Observation> {
        if aim.address.is_loopback() && matches!(*self.state.borrow(), State::Running(..)) {
            return Err(Observation::unknown(OUTSIDE_PROBE_UNAVAILABLE, "this machine has no address but loopback"));
        }
        let open = || Ok(Door::open(self.device()?, aim, way));
        let door = match open()? {
            Err(_) => {
                self.maintain(true, std::slice::from_ref(aim));
                open()?
            }
            door => door,
        };
        door.map_err(|error| Observation::unknown(OUTSIDE_PROBE_UNAVAILABLE, format!("cannot route replies: {error}")))
    }

    fn device(&self) -> Result<Rc<Device>, Observation> {
        match &*self.state.borrow() {
            State::Off => Err(Observation::unknown(OUTSIDE_PROBE_OFF, "outside_probe = false")),
            State::Failed(why, _) => Err(why.clone()),
            State::Running(device) => Ok(device.clone()),
        }
    }
}

fn unavailable(error: &io::Error) -> Observation {
    let text = format!("cannot create a TAP device with /dev/net/tun: {error}");
    if error.kind() == io::ErrorKind::PermissionDenied {
        Observation::unknown(NO_PERMISSION, format!("{text}; it takes CAP_NET_ADMIN"))
    } else {
        Observation::unknown(OUTSIDE_PROBE_UNAVAILABLE, text)
    }
}
