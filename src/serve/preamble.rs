//! What comes before the HTTP request: a PROXY header of either version, or nothing.
//!
//! The header is only skipped. What it claims is never trusted, so telling it from HTTP by its first bytes is safe.

use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

const V1: &[u8] = b"PROXY ";
const V1_MAX: usize = 107;
const V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const V2_FIXED: usize = 16;
const V2_MAX: usize = 4096;
const TLS_HANDSHAKE: u8 = 0x16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    /// HTTP may start at this offset.
    Request(usize),
    Tls,
    /// A bare connection, or a PROXY header alone.
    Nothing,
    Broken,
}

/// None where more bytes are needed.
fn classify(bytes: &[u8]) -> Option<Opening> {
    let may_be = |signature: &[u8]| bytes.iter().zip(signature).all(|(a, b)| a == b);
    let skip = if may_be(V1) {
        match bytes.windows(2).take(V1_MAX - 1).position(|pair| pair == b"\r\n") {
            Some(end) => end + 2,
            None => return (bytes.len() >= V1_MAX).then_some(Opening::Broken),
        }
    } else if may_be(V2) {
        // AWS sends LOCAL with an address family but no addresses, so only the length can be relied on.
        let &[command, _, high, low] = bytes.get(V2.len()..V2_FIXED)? else { return None };
        let length = V2_FIXED + usize::from(u16::from_be_bytes([high, low]));
        if !matches!(command, 0x20 | 0x21) || length > V2_MAX {
            return Some(Opening::Broken);
        }
        length
    } else {
        0
    };
    bytes.get(skip).map(|first| if *first == TLS_HANDSHAKE { Opening::Tls } else { Opening::Request(skip) })
}

/// Reads into `bytes` until it is clear how the connection opens, and leaves there the start of the request.
pub async fn read(stream: &mut TcpStream, bytes: &mut Vec<u8>) -> Opening {
    loop {
        bytes.reserve(512);
        let Ok(1..) = stream.read_buf(bytes).await else { return Opening::Nothing };
        if let Some(opening) = classify(bytes) {
            if let Opening::Request(start) = opening {
                bytes.drain(..start);
            }
            return opening;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn v2(command: u8, family: u8, length: u16) -> Vec<u8> {
        [V2, &[command, family], &length.to_be_bytes(), &vec![0; length.into()]].concat()
    }

    #[test]
    fn finds_the_request_however_the_bytes_arrive() {
        let headers =
            [b"".to_vec(), b"PROXY UNKNOWN\r\n".to_vec(), v2(0x20, 0, 0), v2(0x20, 0x11, 7), v2(0x21, 0x21, 36)];
        for header in headers {
            let bytes = [&header[..], b"GET / HTTP/1.0\r\n\r\n"].concat();
            for length in 0..bytes.len() {
                let expected = (length > header.len()).then_some(Opening::Request(header.len()));
                assert_eq!(classify(&bytes[..length]), expected, "{header:?} cut at {length}");
            }
        }
    }

    #[test]
    fn tells_lookalikes_apart() {
        assert_eq!(classify(b"PROPFIND / HTTP/1.1"), Some(Opening::Request(0)));
        assert_eq!(classify(b"\r\nGET / HTTP/1.1"), Some(Opening::Request(0)));
        assert_eq!(classify(b"PROXY UNKNOWN\r\n\x16\x03"), Some(Opening::Tls));
        assert_eq!(classify(&[V1, &[b'x'; 200]].concat()), Some(Opening::Broken));
        assert_eq!(classify(&v2(0x31, 0, 0)), Some(Opening::Broken));
        assert_eq!(classify(&v2(0x21, 0, 60000)[..16]), Some(Opening::Broken));
    }
}
