//! What the rules in the kernel say about ports, and which rule stops a packet.
