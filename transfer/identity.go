// Package transfer moves byte streams and the commit's messages between agents,
// over gRPC with mutual TLS. There is no CA: each side pins the key that the other
// has published.
package transfer

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/google/renameio/v2"
	"k8s.io/client-go/util/keyutil"
)

// Identity is an agent's key.
type Identity struct {
	Public      ed25519.PublicKey
	certificate tls.Certificate
}

// LoadIdentity reads the key at path, and makes one if there is none.
func LoadIdentity(path string) (*Identity, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		text, err = createKey(path)
	}
	if err != nil {
		return nil, err
	}
	parsed, err := keyutil.ParsePrivateKeyPEM(text)
	if err != nil {
		return nil, fmt.Errorf("%s holds no PEM key; remove it to get a new one: %w", path, err)
	}
	key, ok := parsed.(ed25519.PrivateKey)
	if !ok {
		return nil, fmt.Errorf("%s holds no Ed25519 key; remove it to get a new one", path)
	}
	// The certificate only carries the key: nobody looks at its names or dates.
	template := &x509.Certificate{}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	return &Identity{key.Public().(ed25519.PublicKey), tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}}, nil
}

// Sign returns a signature of text, which must not look like a part of a TLS handshake.
func (id *Identity) Sign(text []byte) []byte {
	return ed25519.Sign(id.certificate.PrivateKey.(ed25519.PrivateKey), text)
}

func createKey(path string) ([]byte, error) {
	_, key, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	text := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})
	return text, renameio.WriteFile(path, text, 0o600)
}

// tlsConfig suits either side. TLS has proved that the peer holds its key by the
// time that any data flows; accepts decides whether that key will do.
func (id *Identity) tlsConfig(accepts func(ed25519.PublicKey) bool) *tls.Config {
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{id.certificate},
		ClientAuth:             tls.RequireAnyClientCert,
		InsecureSkipVerify:     true,
		SessionTicketsDisabled: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if key := peerKey(state); key == nil || !accepts(key) {
				return errors.New("the peer's key is not the one that was published for this migration")
			}
			return nil
		},
	}
}

func peerKey(state tls.ConnectionState) ed25519.PublicKey {
	if len(state.PeerCertificates) == 0 {
		return nil
	}
	key, _ := state.PeerCertificates[0].PublicKey.(ed25519.PublicKey)
	return key
}
