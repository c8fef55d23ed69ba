//! Setting up rustls, for Redis and for PostgreSQL.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::base::error::Error;

pub(crate) fn parse_roots(pem: &[u8]) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    let are_valid = CertificateDer::pem_slice_iter(pem).all(|root| root.is_ok_and(|root| roots.add(root).is_ok()));
    if are_valid && !roots.is_empty() {
        Ok(roots)
    } else {
        Err(Error::setting("root_certificate", "expected certificates in PEM"))
    }
}

pub(crate) fn system_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
}

/// The one that the application has installed, or else ring.
pub(crate) fn provider() -> Arc<CryptoProvider> {
    // Fails if the application has chosen a provider, which then stands.
    #[allow(deprecated, reason = "ring needs no CMake, and an application can install another provider")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    #[allow(deprecated, reason = "it uses the provider that the application may have installed")]
    Arc::clone(ClientConfig::builder().crypto_provider())
}

pub(crate) fn client_config(roots: RootCertStore, identity: Option<(Vec<u8>, Vec<u8>)>) -> Result<ClientConfig, Error> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| Error::setting("redis", error))?.with_root_certificates(roots);
    let Some((chain, key)) = identity else { return Ok(builder.with_no_client_auth()) };
    let wrong = |problem: &str| Error::setting("client_certificate", problem);
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&chain).collect::<Result<_, _>>().unwrap_or_default();
    if chain.is_empty() {
        return Err(wrong("expected certificates in PEM"));
    }
    let key = PrivateKeyDer::from_pem_slice(&key).map_err(|_| wrong("expected a key in PEM, with no passphrase"))?;
    builder.with_client_auth_cert(chain, key).map_err(|error| wrong(&format!("it does not fit its key: {error}")))
}

/// The same, but it encrypts without knowing whom it speaks to.
pub(crate) fn trusting_any(verifying: &ClientConfig) -> ClientConfig {
    let mut trusting = verifying.clone();
    let algorithms = verifying.crypto_provider().signature_verification_algorithms;
    trusting.dangerous().set_certificate_verifier(Arc::new(AnyCertificate(algorithms)));
    // A session that nobody verified must not be resumed by a connection that verifies.
    trusting.resumption = rustls::client::Resumption::disabled();
    trusting
}

/// Accepts any certificate whose key the server holds.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
