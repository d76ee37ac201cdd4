package preflight

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSVEStateIsWhatLiesOutsideTheSmallRegisters(t *testing.T) {
	const header, length = 16, 32
	setWith := func(form byte, offset int) []byte {
		set := make([]byte, header+32*length+17*length/8)
		set[8], set[12], set[header+offset] = length, form, 1
		return set
	}
	assert.False(t, holdsSVEState(setWith(0, 16)), "the small form")
	assert.False(t, holdsSVEState(setWith(1, 31*length+15)), "the low half of Z31")
	assert.True(t, holdsSVEState(setWith(1, 16)), "the high half of Z0")
	assert.True(t, holdsSVEState(setWith(1, 32*length)), "P0")
	assert.True(t, holdsSVEState(setWith(1, 32*length+17*length/8-1)), "FFR")
	assert.True(t, holdsSVEState(setWith(1, 0)[:100]), "cut short")
}
