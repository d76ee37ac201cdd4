package vmflags

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/features"
)

func TestOnlyKnownMappingsPass(t *testing.T) {
	own, err := os.ReadFile("/proc/self/smaps")
	require.NoError(t, err)
	assert.Empty(t, Uncarried(string(own)))

	for _, c := range []struct{ name, flags, want string }{
		{"[anon: a name]", "rd wr wf", ""},
		{"[vvar]", "rd pf io de", ""},
		{"", "rd sl", "a mapping at 1000-2000 that is sealed (" + features.Sealing.Hint() + ")"},
		{"/a file", "rd zz", "a mapping at 1000-2000 /a file that has the unknown flag zz"},
		{"[novel]", "rd", "a mapping at 1000-2000 [novel] that is of an unknown kind"},
		{"/[aio] (deleted)", "rd", "a mapping at 1000-2000 /[aio] (deleted) that is a context of Linux AIO"},
	} {
		assert.Equal(t, c.want, Uncarried(string(own)+"1000-2000 r--p 00000000 00:00 0    "+c.name+"\nSize: 4 kB\nVmFlags: "+c.flags+" \n"))
	}
}
