package sleepers

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestATimeoutIsShortenedOnlyWhereTheProgramCannotSeeIt(t *testing.T) {
	const third = 2 // RDX
	for what, c := range map[string]struct {
		code string
		dead bool
	}{
		"a return":                    {"\xc3", true},
		"a check, and either return":  {"\x48\x3d\x00\xf0\xff\xff\x77\x01\xc3\xc3", true},
		"an overwrite, then a read":   {"\x31\xd2\x48\x89\xd3\xc3", true},
		"a read":                      {"\x48\x89\xd3\xc3", false},
		"a read on one branch":        {"\x77\x01\xc3\x89\xd3\xc3", false},
		"a write of one byte, a read": {"\xb2\x01\x48\x89\xd3\xc3", false},
		"the same call again":         {"\x0f\x05\xc3", false},
		"a read of the red zone":      {"\x48\x8b\x44\x24\x80\xc3", false},
		"a jump through a register":   {"\xff\xe0", false},
		"the end of the code":         {"\x90", false},
	} {
		fetch := func(at uint64) []byte { return []byte(c.code[at:]) }
		assert.Equal(t, c.dead, isDead(fetch, 0, argumentRegisters[third]), what)
	}
}
