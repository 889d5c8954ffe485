//! Links, addresses, routes and the TAP device.
