//! TLS with libpq's settings and rules. PostgreSQL's own manual makes certificates that the web's rules refuse: those of
//! version 1, those that are their own CA, and those that have their name only as the common name.

use std::path::PathBuf;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_name};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};
use tokio_rustls::TlsConnector;
use webpki::{CertRevocationList, OwnedCertRevocationList, RevocationOptionsBuilder};
use x509_parser::oid_registry as oid;
use x509_parser::prelude::{FromDer, X509Certificate, X509Version};

use super::connection_string::Options;

#[derive(Clone)]
pub(super) struct Tls {
    pub connector: TlsConnector,
    pub is_required: bool,
}

#[derive(Debug)]
struct Verifier {
    /// `None` accepts any certificate whose key the server holds.
    roots: Option<Roots>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
struct Roots {
    /// The system's, if none are given.
    system: RootCertStore,
    given: Vec<CertificateDer<'static>>,
    revoked: Vec<CertRevocationList<'static>>,
}

impl Tls {
    /// `None` for `sslmode=disable`.
    pub fn of(options: &Options) -> Result<Option<Self>, String> {
        let trusts_system = options.get("sslrootcert") == Some("system");
        let mode = match options.get("sslmode").map(str::to_ascii_lowercase) {
            Some(mode) => mode,
            None if trusts_system => "verify-full".to_owned(),
            None => "prefer".to_owned(),
        };
        let (is_required, must_verify) = match &*mode {
            "disable" | "allow" | "prefer" | "require" if trusts_system => {
                return Err("`sslrootcert=system` needs `sslmode=verify-full`".to_owned());
            }
            "disable" => return Ok(None),
            "allow" | "prefer" => (false, false),
            "require" => (true, false),
            "verify-ca" | "verify-full" => (true, true),
            _ => return Err("`sslmode` is not `disable`, `prefer`, `require`, `verify-ca` or `verify-full`".to_owned()),
        };
        let given = if trusts_system { None } else { read_pem(options, "sslrootcert", "root.crt")? };
        // Anyone can get a certificate from one of the system's CAs, so only the name makes it worth something.
        let checks_name = mode == "verify-full" || (must_verify && given.is_none());
        let roots = (must_verify || given.is_some()).then(|| Roots::of(given, options)).transpose()?;
        let provider = crate::base::tls::provider();
        let verifier = Verifier { roots, checks_name, algorithms: provider.signature_verification_algorithms };
        let config = client_config(options, provider, verifier)?;
        Ok(Some(Self { connector: Arc::new(config).into(), is_required }))
    }
}

fn client_config(options: &Options, provider: Arc<CryptoProvider>, verifier: Verifier) -> Result<ClientConfig, String> {
    let needs_newest =
        options.get("ssl_min_protocol_version").is_some_and(|least| least.eq_ignore_ascii_case("TLSv1.3"));
    let versions = if needs_newest { &[&rustls::version::TLS13][..] } else { rustls::ALL_VERSIONS };
    let builder = ClientConfig::builder_with_provider(Arc::clone(&provider)).with_protocol_versions(versions);
    let builder = builder.map_err(|error| error.to_string())?.dangerous();
    let builder = builder.with_custom_certificate_verifier(Arc::new(verifier));
    let chain = match options.get("sslcertmode") {
        Some("disable") => None,
        Some("allow") | None => read_pem::<CertificateDer<'_>>(options, "sslcert", "postgresql.crt")?,
        Some(_) => return Err("`sslcertmode` can be `allow` or `disable`".to_owned()),
    };
    let mut config = match chain {
        Some(chain) => {
            let keys = match read_pem::<PrivateKeyDer<'_>>(options, "sslkey", "postgresql.key")? {
                Some(keys) => Some(keys),
                None => read_pem(options, "sslcert", "postgresql.crt").unwrap_or_default(),
            };
            let key = keys.into_iter().flatten().next().ok_or("`sslcert` needs `sslkey`")?;
            let key = provider.key_provider.load_private_key(key).map_err(|error| format!("`sslkey`: {error}"))?;
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key))))
        }
        None => builder.with_no_client_auth(),
    };
    config.enable_sni = options.get("sslsni") != Some("0");
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// From the file that the option names, or else from libpq's default file if there is one. As in sqlx, the option can also
/// be the file's text.
fn read_pem<T: PemObject>(options: &Options, option: &str, default: &str) -> Result<Option<Vec<T>>, String> {
    let default =
        || std::env::home_dir().map(|home| home.join(".postgresql").join(default)).filter(|path| path.exists());
    let Some(path) = options.get(option).map(PathBuf::from).or_else(default) else { return Ok(None) };
    let text = match options.get(option).filter(|value| value.contains("-----BEGIN ")) {
        Some(text) => text.as_bytes().to_vec(),
        None => std::fs::read(path).map_err(|error| format!("`{option}`: {error}"))?,
    };
    match T::pem_slice_iter(&text).collect::<Result<Vec<T>, _>>() {
        Ok(all) if !all.is_empty() => Ok(Some(all)),
        _ => Err(format!("`{option}` must be in PEM, with no passphrase")),
    }
}

impl Roots {
    fn of(given: Option<Vec<CertificateDer<'static>>>, options: &Options) -> Result<Self, String> {
        let system = if given.is_some() { RootCertStore::empty() } else { crate::base::tls::system_roots() };
        let given = given.unwrap_or_default();
        let lists = read_pem::<CertificateRevocationListDer<'_>>(options, "sslcrl", "root.crl")?.unwrap_or_default();
        let revoked = lists.iter().map(|list| OwnedCertRevocationList::from_der(list).map(Into::into));
        Ok(Self {
            system,
            given,
            revoked: revoked.collect::<Result<_, _>>().map_err(|error| format!("`sslcrl`: {error}"))?,
        })
    }

    fn vouch_for(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        algorithms: WebPkiSupportedAlgorithms,
        now: UnixTime,
    ) -> Result<(), rustls::Error> {
        let parsed = parse(certificate)?;
        let has_signed = |root: &CertificateDer<'_>| {
            parse(root).is_ok_and(|root| {
                (root.is_ca() || root.version() == X509Version::V1)
                    && root.validity().is_valid()
                    && root.subject() == parsed.issuer()
                    && parsed.verify_signature(Some(root.public_key())).is_ok()
            })
        };
        let is_given = self.given.iter().any(|root| root == certificate);
        // These two ways cannot use a list of revoked certificates.
        if self.revoked.is_empty()
            && (is_given || (parsed.version() == X509Version::V1 && self.given.iter().any(has_signed)))
        {
            return if parsed.validity().is_valid() { Ok(()) } else { Err(CertificateError::Expired.into()) };
        }
        let lists: Vec<&CertRevocationList<'_>> = self.revoked.iter().collect();
        let revocation = RevocationOptionsBuilder::new(&lists).ok();
        let revocation =
            revocation.map(|builder| builder.with_expiration_policy(webpki::ExpirationPolicy::Enforce).build());
        // The library does not look at the dates of a CA that it is told to trust.
        let mut anchors = self.system.clone();
        let is_valid = |root: &&CertificateDer<'_>| parse(root).is_ok_and(|root| root.validity().is_valid());
        anchors.add_parsable_certificates(self.given.iter().filter(is_valid).cloned());
        let (anchors, usage) = (&anchors.roots, webpki::KeyUsage::server_auth());
        let verified = webpki::EndEntityCert::try_from(certificate).and_then(|certificate| {
            certificate.verify_for_usage(algorithms.all, anchors, intermediates, now, usage, revocation, None).map(drop)
        });
        verified.map_err(|error| rustls::Error::General(format!("the server's certificate is not trusted ({error})")))
    }
}

fn parse<'a>(certificate: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, rustls::Error> {
    X509Certificate::from_der(certificate).map(|(_, parsed)| parsed).map_err(|_| CertificateError::BadEncoding.into())
}

/// rustls would take it from the certificate itself, and refuse one of version 1.
fn public_key<'a>(certificate: &'a CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'a>, rustls::Error> {
    Ok(parse(certificate)?.tbs_certificate.subject_pki.raw.into())
}

fn verify_name<'a>(
    certificate: &CertificateDer<'_>,
    mut issuers: impl Iterator<Item = &'a CertificateDer<'a>>,
    name: &ServerName<'_>,
) -> Result<(), rustls::Error> {
    let parsed = parse(certificate)?;
    // Nothing holds the common name against a CA's limits on names.
    let is_limited =
        issuers.any(|issuer| parse(issuer).is_ok_and(|issuer| !matches!(issuer.name_constraints(), Ok(None))));
    if is_limited || !matches!(parsed.subject_alternative_name(), Ok(None)) {
        return verify_server_name(&ParsedCertificate::try_from(certificate)?, name);
    }
    let host = name.to_str();
    let fits = |common: &str| match common.strip_prefix("*.") {
        Some(domain) => host.split_once('.').is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(domain)),
        None => host.eq_ignore_ascii_case(common),
    };
    let common = parsed.subject().iter_common_name().next().and_then(|common| common.as_str().ok());
    if common.is_some_and(fits) { Ok(()) } else { Err(CertificateError::NotValidForName.into()) }
}

/// The hash of the server's certificate to which SCRAM binds itself, by RFC 5929. `None` if that gives it no hash.
pub(super) fn end_point(certificate: &CertificateDer<'_>) -> Option<Vec<u8>> {
    let algorithm = parse(certificate).ok()?.signature_algorithm.algorithm;
    if [oid::OID_PKCS1_SHA1WITHRSA, oid::OID_PKCS1_SHA256WITHRSA, oid::OID_SIG_ECDSA_WITH_SHA256].contains(&algorithm) {
        Some(Sha256::digest(certificate).to_vec())
    } else if [oid::OID_PKCS1_SHA384WITHRSA, oid::OID_SIG_ECDSA_WITH_SHA384].contains(&algorithm) {
        Some(Sha384::digest(certificate).to_vec())
    } else if [oid::OID_PKCS1_SHA512WITHRSA, oid::OID_SIG_ECDSA_WITH_SHA512].contains(&algorithm) {
        Some(Sha512::digest(certificate).to_vec())
    } else {
        None
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            roots.vouch_for(certificate, intermediates, self.algorithms, now)?;
        }
        if self.checks_name {
            verify_name(certificate, self.roots.iter().flat_map(|roots| &roots.given).chain(intermediates), name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = public_key(certificate)?;
        let key = webpki::RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = schemes.flat_map(|(_, algorithms)| algorithms.iter());
        if algorithms.any(|&algorithm| key.verify_signature(algorithm, message, signed.signature()).is_ok()) {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            Err(CertificateError::BadSignature.into())
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = public_key(certificate)?;
        verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
