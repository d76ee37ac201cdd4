package cow

import (
	"errors"
	"io"
	"os"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/memory"
)

// providePages makes a pages image at path, and returns the runs that describe it. It copies nothing if it need not.
func providePages(path string, staged *os.File, pages memory.Extents) ([]image.Run, error) {
	if runs, possible := inPlace(pages); possible {
		return runs, os.Link(staged.Name(), path)
	}
	var runs []image.Run
	for _, e := range pages {
		runs = append(runs, image.Run{Start: e.Address, End: e.End(), Where: image.Present})
	}
	return runs, pack(path, staged, pages)
}

// inPlace describes the staged file itself, which CRIU can read only forwards. It passes over a run that
// lies below the address it seeks, so a run at address 0 stands for whatever is between two extents.
func inPlace(pages memory.Extents) (runs []image.Run, possible bool) {
	var offset uint64
	for _, e := range pages {
		if e.Offset < offset || e.Offset-offset > e.Address {
			return nil, false
		}
		if e.Offset > offset {
			runs = append(runs, image.Run{End: e.Offset - offset, Where: image.Present})
		}
		runs, offset = append(runs, image.Run{Start: e.Address, End: e.End(), Where: image.Present}), e.Offset+e.Length
	}
	return runs, true
}

func pack(path string, staged *os.File, pages memory.Extents) (err error) {
	packed, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, packed.Close()) }()
	for _, e := range pages {
		if _, err := staged.Seek(int64(e.Offset), io.SeekStart); err != nil {
			return err
		}
		if _, err := io.CopyN(packed, staged, int64(e.Length)); err != nil {
			return err
		}
	}
	return nil
}
