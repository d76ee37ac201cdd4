package fixups

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/tty"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu/image"
)

// DevTTYOptions make CRIU dump an open /dev/tty without judging it. It would accept
// one only in a session leader that is in the foreground, which rules out a pager,
// and a shell that runs a command. See PrepareTerminals.
func DevTTYOptions(b bundle.Bundle) ([]string, error) {
	pid, err := b.Pid()
	if err != nil {
		return nil, err
	}
	var node unix.Stat_t
	if unix.Lstat(fmt.Sprintf("/proc/%d/root/dev/tty", pid), &node) != nil || node.Rdev != unix.Mkdev(5, 0) {
		return nil, nil
	}
	return []string{fmt.Sprintf("external tty[%x:%x]", node.Rdev, node.Dev)}, nil
}

// PrepareTerminals rewrites the images so that CRIU restores each terminal, and
// gives it to its session.
func PrepareTerminals(dir image.Dir) error {
	terminals, err := image.Entries[tty.TtyInfoEntry](dir.File("tty-info"))
	if err != nil || len(terminals) == 0 {
		return err
	}
	merged := map[uint32]uint32{}
	err = image.Rewrite(dir.File("files"), func(files []*fdinfo.FileEntry) ([]*fdinfo.FileEntry, error) {
		opened := map[uint32][]*tty.TtyFileEntry{}
		for _, file := range files {
			if file.Tty != nil {
				opened[file.Tty.GetTtyInfoId()] = append(opened[file.Tty.GetTtyInfoId()], file.Tty)
			}
		}
		if err := resolveDevTTY(terminals, opened); err != nil {
			return nil, err
		}
		for id, slaves := range opened {
			// A slave's ID is even, and its master's is the next.
			if id%2 == 0 && len(opened[id+1]) == 0 && len(slaves)%2 == 0 {
				from, into := mostAlike(slaves)
				merged[from.GetId()] = into.GetId()
			}
		}
		return slices.DeleteFunc(files, func(file *fdinfo.FileEntry) bool { return merged[file.GetId()] != 0 }), nil
	})
	if err != nil {
		return err
	}
	err = image.Edit(dir.Find("fdinfo-*"), func(descriptor *fdinfo.FdinfoEntry) bool {
		descriptor.Id = new(cmp.Or(merged[descriptor.GetId()], descriptor.GetId()))
		return true
	})
	if err != nil {
		return err
	}
	return image.Rewrite(dir.File("tty-info"), func(all []*tty.TtyInfoEntry) ([]*tty.TtyInfoEntry, error) {
		return slices.DeleteFunc(all, isDevTTY), nil
	})
}

func isDevTTY(terminal *tty.TtyInfoEntry) bool { return terminal.GetType() == tty.TtyType_EXT_TTY }

// resolveDevTTY turns each open /dev/tty into the pseudo-terminal that it stands for.
func resolveDevTTY(terminals []*tty.TtyInfoEntry, opened map[uint32][]*tty.TtyFileEntry) error {
	for _, alias := range terminals {
		if !isDevTTY(alias) {
			continue
		}
		i := slices.IndexFunc(terminals, func(t *tty.TtyInfoEntry) bool {
			return t.GetType() == tty.TtyType_PTY && t.GetId()%2 == 0 && t.GetSid() == alias.GetSid() && len(opened[t.GetId()]) > 0
		})
		if i < 0 {
			return fmt.Errorf("session %d has its terminal open only as /dev/tty", alias.GetSid())
		}
		actual := terminals[i].GetId()
		for _, file := range opened[alias.GetId()] {
			file.TtyInfoId, file.RegfId = &actual, opened[actual][0].RegfId
			opened[actual] = append(opened[actual], file)
		}
		delete(opened, alias.GetId())
	}
	return nil
}

// mostAlike picks two open file descriptions of a terminal to become one. CRIU
// takes any two for a master and its slave, and makes only one that is left over
// the controlling terminal. So their number has to be odd.
func mostAlike(files []*tty.TtyFileEntry) (from, into *tty.TtyFileEntry) {
	difference := func(from, into *tty.TtyFileEntry) (weight int) {
		if access := into.GetFlags() & unix.O_ACCMODE; access != unix.O_RDWR && access != from.GetFlags()&unix.O_ACCMODE {
			weight += 2
		}
		if (from.GetFlags()^into.GetFlags())&unix.O_NONBLOCK != 0 {
			weight++
		}
		return weight
	}
	from, into = files[1], files[0]
	for _, a := range files {
		for _, b := range files {
			if a != b && difference(a, b) < difference(from, into) {
				from, into = a, b
			}
		}
	}
	return from, into
}
