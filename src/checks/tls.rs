//! Whom an HTTPS check trusts.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio_rustls::TlsConnector;

use crate::config::{Trust, open_file};

/// Debian's and Flatcar's, then Red Hat's and Amazon's.
const SYSTEM_BUNDLES: [&str; 2] = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];

pub fn connector(trust: &Trust) -> Result<TlsConnector> {
    #[expect(deprecated, reason = "for lacking post-quantum key exchange, which a health check can do without")]
    let provider = Arc::new(ring::default_provider());
    let file = match trust {
        Trust::Anybody => None,
        Trust::CaFile(file) => Some(file.clone()),
        Trust::System => {
            let bundle = SYSTEM_BUNDLES.iter().map(PathBuf::from).find(|bundle| bundle.exists());
            Some(bundle.context("this machine has no CA bundle: set `ca_file`, or `verify = false`")?)
        }
    };
    let mut verifier =
        Verifier { chain: None, pinned: Vec::new(), algorithms: provider.signature_verification_algorithms };
    if let Some(file) = file {
        let certificates = certificates(&file)?;
        let mut roots = RootCertStore::empty();
        let (usable, _) = roots.add_parsable_certificates(certificates.iter().cloned());
        ensure!(usable > 0, "{} holds no PEM certificate", file.display());
        verifier.chain = Some(WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()?);
        if *trust != Trust::System {
            verifier.pinned = certificates;
        }
    }
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    // A resumed session would hide a certificate that has changed or expired.
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config).into())
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = || anyhow::Ok(CertificateDer::pem_reader_iter(open_file(file)?).collect::<Result<_, _>>()?);
    read().with_context(|| format!("cannot read {}", file.display()))
}

#[derive(Debug)]
struct Verifier {
    /// None accepts anybody.
    chain: Option<Arc<WebPkiServerVerifier>>,
    /// A self-signed server is its own CA, which webpki refuses. It is trusted if it is in `ca_file` itself.
    pinned: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.chain.as_ref().map(|chain| chain.verify_server_cert(leaf, intermediates, name, ocsp, now)) {
            // webpki checks the dates before it finds that the certificate is a CA's, and the name after.
            Some(Err(Error::InvalidCertificate(rustls::CertificateError::Other(_)))) if self.pinned.contains(leaf) => {
                rustls::client::verify_server_name(&leaf.try_into()?, name).map(|()| ServerCertVerified::assertion())
            }
            Some(verdict) => verdict,
            None => Ok(ServerCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chain
            .as_ref()
            .map_or(Ok(HandshakeSignatureValid::assertion()), |it| it.verify_tls12_signature(message, leaf, signature))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chain
            .as_ref()
            .map_or(Ok(HandshakeSignatureValid::assertion()), |it| it.verify_tls13_signature(message, leaf, signature))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
