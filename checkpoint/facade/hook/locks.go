package hook

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"

	"golang.org/x/sys/unix"
)

// lockLine is one of /proc/locks or of fdinfo: what precedes the file's identity, that, and the range.
var lockLine = regexp.MustCompile(`(?m)^(.* )([0-9a-f]+:[0-9a-f]+:\d+)( \d+ \w+)$`)

// renameLocks lists locks under the identities that their files are shown. A line must keep its length, so one
// that would grow by more than its spare spaces stays as it is.
func (r *request) renameLocks(table Table) {
	text := make([]byte, r.batch.end-r.batch.at)
	if !r.read(r.batch.at, text) || !lockLine.Match(text) {
		return
	}
	r.write(r.batch.at, lockLine.ReplaceAllFunc(text, func(line []byte) []byte {
		parts := lockLine.FindSubmatch(line)
		var major, minor uint32
		var inode uint64
		if _, err := fmt.Sscanf(string(parts[2]), "%x:%x:%d", &major, &minor, &inode); err != nil {
			return line
		}
		shown := table.Shown(Identity{DeviceOf(unix.Mkdev(major, minor)), inode})
		name := fmt.Sprintf("%02x:%02x:%d", shown.Device>>minorBits, shown.Device&(1<<minorBits-1), shown.Inode)
		if renamed := slices.Concat(respace(parts[1], len(parts[2])-len(name)), []byte(name), parts[3]); len(renamed) == len(line) {
			return renamed
		}
		return line
	}))
}

// respace changes the length of a text, but only where the kernel aligns its columns and so readers expect several spaces.
func respace(text []byte, by int) []byte {
	gap := []byte("  ")
	if by < 0 {
		return bytes.Replace(text, gap, gap[1:], -by)
	}
	return bytes.Replace(text, gap, bytes.Repeat(gap[1:], len(gap)+by), 1)
}
