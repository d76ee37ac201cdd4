package fixups

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/memory/segments"
)

func TestOnlyPlainMappingsOfASegmentAreHidden(t *testing.T) {
	device, err := segments.Device()
	require.NoError(t, err)
	mapping := func(start uint64, permissions string, device, inode uint64, name, flags string) string {
		return fmt.Sprintf("%x-%x %s 00002000 %02x:%02x %d    %s\nVmFlags: %s \n",
			start, start+0x1000, permissions, unix.Major(device), unix.Minor(device), inode, name, flags)
	}
	plain := mapping(0x1000, "r--s", device, 7, "/dev/zero (deleted)", "rd sh mr mw dc")
	rest := mapping(0x2000, "rw-s", device+1, 7, "/memfd:another device (deleted)", "rd wr sh mr mw") +
		mapping(0x3000, "rw-s", device, 7, "/SYSV00000000 (deleted)", "rd wr sh mr mw") +
		mapping(0x4000, "rw-s", device, 8, "/memfd:locked (deleted)", "rd wr sh mr mw") +
		mapping(0x5000, "rw-s", device, 8, "/memfd:locked (deleted)", "rd wr sh mr mw lo") +
		mapping(0x6000, "r--s", device, 9, "/memfd:sealed (deleted)", "rd mr ms") +
		mapping(0x7000, "rw-p", 0, 0, "", "rd wr mr mw")
	o := omission{7: 1 << 20, 8: 1 << 20, 9: 1 << 20}

	o.narrow(&abridgement{smaps: plain + rest})
	shown, hidden := o.split(plain + rest)

	assert.Equal(t, omission{7: 1 << 20}, o)
	assert.Equal(t, rest, shown)
	require.Len(t, hidden, 1)
	entry := hidden[0].entry(5)
	assert.Equal(t, []uint64{0x1000, 0x2000, 0x2000, 5, unix.PROT_READ, 1 << unix.MADV_DONTFORK},
		[]uint64{entry.GetStart(), entry.GetEnd(), entry.GetPgoff(), entry.GetShmid(), uint64(entry.GetProt()), entry.GetMadv()})
}
