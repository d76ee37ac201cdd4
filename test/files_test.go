package test

import (
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
)

func TestFilesArriveExactly(t *testing.T) {
	t.Parallel()
	eachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := newSpace(t)
		pod := onRuntime(s.filerPod("exact", "main"))
		initScript(pod, "for v in /disk /ram; do mkdir -p $v/a/folder; echo init >$v/a/file; done")
		for _, volume := range []string{"disk", "ram"} {
			mountSubPath(pod, volume, "a/folder", "/sub/"+volume+"-folder")
			mountSubPath(pod, volume, "a/file", "/sub/"+volume+"-file")
		}
		pod = s.start(pod)
		f := s.filers(&pod)[0]
		folders := []string{"/", "/disk", "/ram", "/dev/shm", "/sub/disk-folder", "/sub/ram-folder"}
		f.each("listen", "/listening", "/disk/listening")
		f.do("open", "/sub/disk-file", "rw")
		f.do("open", "/disk/removed", "rw")
		f.sh("rm /bin/vi /disk/removed; chmod 700 /bin; echo last words >/dev/termination-log")

		for move, to := range []string{node2.Name, node3.Name} {
			for _, folder := range folders {
				f.do("populate", folder+"/"+to)
			}
			if move > 0 {
				// What the first move brought changes too, and so do the names behind the subPaths.
				f.sh(`for d in ` + strings.Join(folders, " ") + `; do
					cd $d; mv node2 renamed; rm -r renamed/doomed renamed/deep/er; echo more >>renamed/data; done
					rm /bin/ed; mv /disk/a /disk/b; mv /ram/a /ram/b`)
			}
			before := f.each("describe", append(folders, "/sub/disk-file", "/sub/ram-file")...)
			require.Contains(t, before["/disk"], "user.note")
			require.NotContains(t, before["/"], `"/bin/vi"`)

			pod = s.move(pod, to)

			f.assertTrees(before)
			f.do("write", "/sub/disk-file", to)
			assert.Equal(t, "last words", f.sh(`for v in disk ram; do
				test /sub/$v-file -ef /$v/?/file; test /sub/$v-folder -ef /$v/?/folder; done; cat /dev/termination-log`))
		}
		assert.Equal(t, "node2node3", f.do("cat", "/disk/b/file"))
	})
}

func TestRemovedFilesStayOpenAndShared(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	pod := s.filerPod("nameless", "main", "peer")
	mountSubPath(pod, "disk", "folder", "/sub")
	pod = s.start(pod)
	filers := s.filers(&pod)
	f, peer := filers[0], filers[1]
	removed := []string{"/removed", "/disk/removed", "/sub/removed", "/disk/replaced", "/disk/gone/removed", "/disk/relinked", "/relinked", "/dev/shm/segment", "/dev/shm/sem.tmp"}
	f.sh("mkdir /disk/gone /disk/cwd")
	for _, path := range removed {
		f.do("open", path, "rw")
		f.do("write", path, "written.", "1024")
	}
	f.do("open", "/filer")
	f.do("chdir", "/disk/cwd")
	for _, each := range filers {
		each.do("open", "/dev/shm/segment", "rw")
		each.do("map", "/dev/shm/segment", "rw")
	}
	// sem_open maps a temporary file, links it to its name, removes it and closes it.
	f.do("map", "/dev/shm/sem.tmp", "rw")
	f.do("close", "/dev/shm/sem.tmp")
	f.sh(`ln /dev/shm/sem.tmp /dev/shm/sem.name; ln /disk/relinked /disk/folder/kept; ln /relinked /bin/kept
		rm /filer ` + strings.Join(removed, " ") + `; rmdir /disk/gone /disk/cwd; echo new >/disk/replaced; mkdir /disk/cwd`)
	peer.do("open", "/dev/shm/sem.name", "rw")
	peer.do("map", "/dev/shm/sem.name", "rw")
	held := append([]string{"/filer"}, removed[:len(removed)-1]...)

	for _, to := range []string{node2.Name, node3.Name} {
		trees, open := f.each("describe", "/", "/disk", "/dev/shm"), f.each("stat", held...)

		pod = s.move(pod, to)

		f.assertTrees(trees)
		assert.Equal(t, open, f.each("stat", held...))
		assert.Equal(t, "/disk/removed (deleted)", f.sh(`for fd in /proc/1/fd/*; do readlink $fd || :; done | grep ^/disk/removed`))
		for mine, theirs := range map[string]string{"/dev/shm/segment": "/dev/shm/segment", "/dev/shm/sem.tmp": "/dev/shm/sem.name"} {
			f.do("poke", mine, to+"\x00")
			assert.Equal(t, to, peer.do("peek", theirs), mine)
		}
		for path, kept := range map[string]string{"/disk/relinked": "/sub/kept", "/relinked": "/bin/kept"} {
			f.do("write", path, to)
			assert.True(t, strings.HasSuffix(f.do("cat", kept), to), path)
		}
	}
}

func TestFileLocksStayHeld(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	pod := s.start(onBothEngines(s.filerPod("locks", "main", "peer")))
	filers := s.filers(&pod)
	f, peer := filers[0], filers[1]
	var locked []string
	for _, kind := range []string{"flock", "posix", "ofd"} {
		// SQLite both maps and locks the index of its write-ahead log.
		for _, path := range []string{"/" + kind, "/disk/" + kind, "/disk/mapped-" + kind} {
			f.do("open", path, "rw")
			f.do("write", path, "x")
			f.do("lock", path, kind)
			locked = append(locked, path)
		}
		f.do("map", "/disk/mapped-"+kind, "rw")
		peer.do("open", "/disk/mapped-"+kind, "rw")
	}
	before := f.each("locks", locked...)
	require.Equal(t, "POSIX READ 128 EOF, POSIX WRITE 120 120", before["/disk/mapped-posix"])

	for _, to := range []string{node2.Name, node3.Name} {
		pod = s.move(pod, to)

		assert.Equal(t, before, f.each("locks", locked...))
		for _, kind := range []string{"flock", "posix", "ofd"} {
			_, err := peer.try("lock", "/disk/mapped-"+kind, kind)
			assert.ErrorContains(t, err, "resource temporarily unavailable", kind)
		}
	}
}

func TestWatchesMove(t *testing.T) {
	long(t)
	t.Parallel()
	s := newSpace(t)
	pod := s.start(s.filerPod("watcher", "main"))
	f := s.filers(&pod)[0]
	folders := []string{"/", "/bin", "/made/deep", "/disk", "/disk/deep", "/ram/deep", "/dev/shm"}
	files := []string{"/bin/busybox", "/made/file", "/disk/deep/file", "/ram/file", "/dev/termination-log"}
	f.sh("mkdir -p /made/deep /disk/deep /ram/deep; touch /made/file /disk/deep/file /ram/file")
	f.do("open", "/disk/removed", "rw")
	f.each("watch", "/disk/removed")
	f.sh("rm /disk/removed")
	f.each("watch", folders...)
	f.each("watch", files...)
	f.events()

	for _, to := range []string{node2.Name, node3.Name} {
		pod = s.move(pod, to)

		assert.Empty(t, f.events(), "the move itself is no event")
		f.sh(`for d in ` + strings.Join(folders, " ") + `; do mkdir $d/` + to + `; done; chmod +r ` + strings.Join(files, " "))
		f.do("write", "/disk/removed", "x")
		want := []string{"modify /disk/removed"}
		for _, folder := range folders {
			want = append(want, "create "+folder+" "+to)
		}
		for _, file := range files {
			want = append(want, "attrib "+file)
		}
		assert.Subset(t, f.events(), want)
	}

	f.sh("touch /disk/unread")
	m := s.failed(s.begin(live(pod, node1.Name)), v1alpha1.ReasonUnsupportedFile)
	assert.Contains(t, m.Status.Message, "has unread inotify events")
	s.kubectl("annotate", "pod", pod.Name, allow.Annotation+"="+string(allow.LostEvents))
	pod = s.move(pod, node1.Name)
	assert.Equal(t, []string{"overflow"}, f.events(), "a watcher is told that it has lost events")
}

func TestFilesInMemoryCountAgainstTheirPod(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	pod := s.start(s.filerPod("charged", "main"))
	f := s.filers(&pod)[0]
	f.sh("for d in /ram /dev/shm; do head -c 16777216 /dev/urandom >$d/file; done")

	pod = s.move(pod, node2.Name)

	shmem, err := strconv.Atoi(on(t, node2, `find /sys/fs/cgroup -path "*/pod$1/memory.stat" -exec cat {} + |
		awk '$1 == "shmem" || $1 == "total_shmem" { bytes = $2 } END { print bytes }'`, string(pod.UID)))
	require.NoError(t, err)
	assert.InDelta(t, 32<<20, shmem, 2<<20)
}
