package transfer

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyTheAgentThatASecretWasSealedForReadsIt(t *testing.T) {
	asked, other, secret := newIdentity(t), newIdentity(t), []byte("a snapshot's key")
	sealed, err := Seal(asked.SealingKey(), secret)
	require.NoError(t, err)
	assert.NotContains(t, string(sealed), string(secret))

	_, err = other.Unseal(sealed)
	assert.ErrorContains(t, err, "another agent")
	opened, err := asked.Unseal(sealed)
	require.NoError(t, err)
	assert.Equal(t, secret, opened)
}
