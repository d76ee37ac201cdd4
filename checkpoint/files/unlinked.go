package files

import (
	"cmp"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// Unlinked is a regular file that has lost the name under which it is open. It
// travels like any other, under UnlinkedName in the root, until a pass no longer
// lists it. If it has other names in the tree, that is one more link to it.
type Unlinked struct {
	ID FileID
	// Link is a link in /proc that leads to it.
	Link string
}

// UnlinkedName is the name that an unlinked file has in the target's root.
func UnlinkedName(id FileID) string { return fmt.Sprintf(".drover-%x-%x", id.Device, id.Inode) }

// graft adds unlinked files to the root, and returns the link that leads to each. One that the
// program has closed since it was listed is left out, unless the program is frozen.
func graft(root *inode, unlinked []Unlinked, frozen bool) (map[FileID]string, error) {
	links := map[FileID]string{}
	for _, u := range unlinked {
		pinned, st, err := pinLink(u.Link)
		pinned.close()
		if err == nil && (st.id != u.ID || st.format() != unix.S_IFREG) {
			err = unix.ESTALE
		}
		if err != nil && frozen {
			return nil, fmt.Errorf("open %s: %w", u.Link, err)
		} else if err != nil {
			continue
		}
		links[u.ID] = u.Link
		listing, name := cmp.Or(root.parts, &parts{}), UnlinkedName(u.ID)
		if i, taken := listing.find(name); !taken {
			listing.entries = slices.Insert(listing.entries, i, entry{inode: new(newInode(&st)), offset: uint32(len(listing.text)), length: uint16(len(name))})
			listing.text, listing.lasting = listing.text+name, false
		} else if listing.entries[i].inode.id() != u.ID {
			return nil, &UnsupportedError{Path: name, What: "a name that Drover needs"}
		}
		root.parts = listing
	}
	return links, nil
}

// pin holds the file that is being edited.
func (e *edit) pin() (handle, status, error) {
	link := e.procLinks[e.inode.id()]
	if link == "" || !e.inode.hasOwnContent() {
		return e.root.pin(e.path)
	}
	pinned, st, err := pinLink(link)
	if err != nil {
		err = fmt.Errorf("%w: %w", unix.ESTALE, err) // A process that ends gives any of several errors.
	}
	return pinned, st, err
}

func pinLink(link string) (handle, status, error) {
	fd, err := unix.Open(link, unix.O_PATH|unix.O_CLOEXEC, 0)
	return described(handle(fd), err)
}
