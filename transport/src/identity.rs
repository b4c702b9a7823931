//! Mutual TLS from the job's secret.
//!
//! Every node derives the same certificate authority from the secret, signs itself a fresh leaf,
//! and trusts that authority alone. Any holder of the secret can sign any name, so the node's name
//! in a leaf guards against dialling the wrong address, not against a lying member.

use std::error::Error;
use std::io;
use std::sync::Arc;

use aws_lc_rs::hkdf;
use aws_lc_rs::signature::Ed25519KeyPair;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ED25519};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::secret::random_bytes;
use crate::{NodeId, Secret};

/// The application protocols, which tell a listener what a connection is for.
pub(crate) const CONTROL: &[u8] = b"noderun-control";
pub(crate) const DATA: &[u8] = b"noderun-data";

/// A node's id, and the TLS settings that prove it holds the job's secret.
#[derive(Clone)]
pub struct Identity {
    id: NodeId,
    client: ClientConfig,
    server: Arc<ServerConfig>,
}

impl Identity {
    /// A fresh identity with a random id.
    pub fn new(secret: &Secret) -> io::Result<Self> {
        Self::derive(secret, NodeId(random_u64())).map_err(io::Error::other)
    }

    fn derive(secret: &Secret, id: NodeId) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let mut seed = [0; 32];
        hkdf::Salt::new(hkdf::HKDF_SHA256, b"noderun")
            .extract(secret.bytes())
            .expand(&[b"certificate authority"], hkdf::HKDF_SHA256)?
            .fill(&mut seed)?;
        let authority_key = Ed25519KeyPair::from_seed_unchecked(&seed)?.to_pkcs8v1()?;
        let authority_key =
            KeyPair::from_pkcs8_der_and_sign_algo(&authority_key.as_ref().into(), &PKCS_ED25519)?;
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, "noderun job");
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let mut roots = RootCertStore::empty();
        roots.add(authority.self_signed(&authority_key)?.into())?;
        let roots = Arc::new(roots);

        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        let leaf = CertificateParams::new([server_name(None), server_name(Some(id))])?
            .signed_by(&key, &Issuer::new(authority, authority_key))?;
        let chain = vec![leaf.der().clone()];
        let key = || PrivatePkcs8KeyDer::from(key.serialize_der()).into();

        let provider = Arc::new(CryptoProvider {
            cipher_suites: vec![cipher_suite::TLS13_AES_128_GCM_SHA256],
            ..default_provider()
        });
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots.clone())
            .with_client_auth_cert(chain.clone(), key())?;
        let members_only =
            WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?;
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(members_only)
            .with_single_cert(chain, key())?;
        server.alpn_protocols = vec![CONTROL.into(), DATA.into()];
        server.send_tls13_tickets = 0;
        Ok(Self { id, client, server: Arc::new(server) })
    }

    /// This node's id.
    pub fn id(&self) -> NodeId {
        self.id
    }

    pub(crate) fn client(&self, protocol: &[u8]) -> Arc<ClientConfig> {
        let mut client = self.client.clone();
        client.alpn_protocols = vec![protocol.into()];
        Arc::new(client)
    }

    pub(crate) fn server(&self) -> Arc<ServerConfig> {
        self.server.clone()
    }
}

/// The name to dial: one node's, or with `None` the name that every member answers to.
pub(crate) fn server_name(node: Option<NodeId>) -> String {
    node.map_or_else(|| "member.noderun".into(), |id| format!("n{id}.noderun"))
}

/// An unpredictable number, for ids.
pub fn random_u64() -> u64 {
    u64::from_ne_bytes(random_bytes())
}
