// The least that an eBPF data plane does: it serves 10.80.0.11:30080 from 10.244.1.2:80, with no netfilter rule.
// It includes no headers, so that clang is all it takes to build.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;

// The kernel's helpers, by their numbers in linux/bpf.h.
static long (*const store_bytes)(void *packet, u32 at, const void *from, u32 length, long flags) = (void *)9;
static long (*const mend_ip_checksum)(void *packet, u32 at, long from, long to, long size) = (void *)10;
static long (*const mend_tcp_checksum)(void *packet, u32 at, long from, long to, long flags) = (void *)11;
static long (*const load_bytes)(const void *packet, u32 at, void *to, u32 length) = (void *)26;

enum { PASS = 0, TCP = 6, IN_PSEUDO_HEADER = 0x10 };
// Offsets in an Ethernet frame whose IPv4 header has no options.
enum { ETHER_TYPE = 12, PROTOCOL = 23, IP_CHECKSUM = 24, ADDRESSES = 26, PORTS = 34, TCP_CHECKSUM = 50 };
enum end { SOURCE, DESTINATION };

struct endpoint {
    u32 address;
    u16 port;
};

#define ENDPOINT(a, b, c, d, port) \
    (struct endpoint) { __builtin_bswap32(a << 24 | b << 16 | c << 8 | d), __builtin_bswap16(port) }
#define NODE_PORT ENDPOINT(10, 80, 0, 11, 30080)
#define POD ENDPOINT(10, 244, 1, 2, 80)

__attribute__((always_inline)) static int rewrite(void *packet, enum end end, struct endpoint from, struct endpoint to) {
    u32 address_at = ADDRESSES + 4 * end, port_at = PORTS + 2 * end;
    struct endpoint found = {};
    u16 type = 0;
    u8 protocol = 0;
    load_bytes(packet, ETHER_TYPE, &type, 2);
    load_bytes(packet, PROTOCOL, &protocol, 1);
    load_bytes(packet, address_at, &found.address, 4);
    load_bytes(packet, port_at, &found.port, 2);
    if (type == __builtin_bswap16(0x0800) && protocol == TCP && found.address == from.address && found.port == from.port) {
        store_bytes(packet, address_at, &to.address, 4, 0);
        store_bytes(packet, port_at, &to.port, 2, 0);
        mend_ip_checksum(packet, IP_CHECKSUM, from.address, to.address, 4);
        mend_tcp_checksum(packet, TCP_CHECKSUM, from.address, to.address, IN_PSEUDO_HEADER | 4);
        mend_tcp_checksum(packet, TCP_CHECKSUM, from.port, to.port, 2);
    }
    return PASS;
}

__attribute__((section("ingress"))) int to_the_pod(void *packet) { return rewrite(packet, DESTINATION, NODE_PORT, POD); }

__attribute__((section("egress"))) int to_the_client(void *packet) { return rewrite(packet, SOURCE, POD, NODE_PORT); }
