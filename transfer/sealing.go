package transfer

import (
	"crypto/ecdh"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"errors"

	"golang.org/x/crypto/nacl/box"
)

const sealingKeyBytes = 32

// sealingKeys follow from the agent's one key, so replacing that replaces them.
func (id *Identity) sealingKeys() (public, private *[sealingKeyBytes]byte) {
	// Neither can fail for these lengths.
	secret, _ := hkdf.Key(sha256.New, id.certificate.PrivateKey.(ed25519.PrivateKey).Seed(), nil, "drover sealing key", sealingKeyBytes)
	key, _ := ecdh.X25519().NewPrivateKey(secret)
	return (*[sealingKeyBytes]byte)(key.PublicKey().Bytes()), (*[sealingKeyBytes]byte)(secret)
}

// SealingKey is what Seal needs in order to write to this agent.
func (id *Identity) SealingKey() []byte {
	public, _ := id.sealingKeys()
	return public[:]
}

// Seal returns a secret so that only the agent with that key can read it.
func Seal(sealingKey, secret []byte) ([]byte, error) {
	if len(sealingKey) != sealingKeyBytes {
		return nil, errors.New("its agent has published no sealing key")
	}
	return box.SealAnonymous(nil, secret, (*[sealingKeyBytes]byte)(sealingKey), rand.Reader)
}

// Unseal undoes Seal.
func (id *Identity) Unseal(sealed []byte) ([]byte, error) {
	public, private := id.sealingKeys()
	secret, ok := box.OpenAnonymous(nil, sealed, public, private)
	if !ok {
		return nil, errors.New("the key was sealed for another agent")
	}
	return secret, nil
}
