package proc

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// OpenFile is a descriptor, with the name of what it leads to.
type OpenFile struct {
	Fd   int
	Name string
}

// Tables holds the descriptors of processes in rising order, by their pids on the node. A pause reads them once, before the dump, whose
// code opens files inside the processes.
type Tables map[int][]OpenFile

// TablesOf passes over what is closed meanwhile. A process that has ended has none.
func TablesOf(pids []int) (Tables, error) {
	tables := Tables{}
	for _, pid := range pids {
		var err error
		if tables[pid], err = tableOf(pid); err != nil && !Gone(err) {
			return nil, err
		}
	}
	return tables, nil
}

// Pids are in rising order.
func (t Tables) Pids() []int { return slices.Sorted(maps.Keys(t)) }

// tableOf also returns the others if one cannot be read.
func tableOf(pid int) (files []OpenFile, err error) {
	folder, err := os.Open(fmt.Sprintf("/proc/%d/fd", pid))
	if err != nil {
		return nil, err
	}
	defer func() { _ = folder.Close() }()
	numbers, err := folder.Readdirnames(-1)
	var name [unix.PathMax]byte
	at := int(folder.Fd())
	for _, number := range numbers {
		fd, _ := strconv.Atoi(number)
		if size, failure := unix.Readlinkat(at, number, name[:]); failure == nil {
			files = append(files, OpenFile{fd, string(name[:size])})
		} else if !Gone(failure) {
			err = &fs.PathError{Op: "readlink", Path: Link(pid, fd), Err: failure}
		}
	}
	return files, err
}
