package held

import (
	"path"
	"regexp"
	"strings"

	"drover.dev/drover/internal/errclass"
)

// emptyDirPrefix matches the way to an emptyDir on disk within its file system.
var emptyDirPrefix = regexp.MustCompile(`^.*?/volumes/kubernetes\.io~empty-dir/[^/]+`)

func (s *surveying) noteMounts() error {
	s.notes.SubPaths, s.notes.Edited = map[string]string{}, map[string][]byte{}
	for _, m := range s.layout[1:] {
		if m.origin == fromCRIU {
			continue
		}
		s.notes.Binds = append(s.notes.Binds, m.point)
		if err := s.noteEdits(m); err != nil {
			return err
		}
	}
	for _, on := range s.view.mounts {
		root, removed := strings.CutSuffix(on.Root, "//deleted")
		s.notes.StaleMounts = s.notes.StaleMounts || removed
		if m := s.layout.at(on.Mountpoint); m.point == on.Mountpoint && m.origin == fromTree && m.isSubPath {
			subPath := path.Join(".", emptyDirPrefix.ReplaceAllString(root, ""))
			if removed || !sameFile(path.Join(m.treeRoot, subPath), m.source) {
				s.refuseMount("mounts %q of %s at %s with subPath, and that has been removed or replaced", subPath, m.tree, m.point)
			}
			s.notes.SubPaths[m.point] = subPath
		}
	}
	return nil
}

func (s *surveying) refuseMount(format string, args ...any) {
	s.Problems = append(s.Problems, *errclass.UnsupportedFile.Errorf("container %s "+format, append([]any{s.name}, args...)...))
}
