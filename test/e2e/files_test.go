package e2e

import (
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

func TestFilesArriveExactly(t *testing.T) {
	t.Parallel()
	EachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := NewSpace(t)
		pod := onRuntime(s.FilerPod("exact", "main"))
		initScript(pod, "for v in /disk /ram; do mkdir -p $v/a/folder; echo init >$v/a/file; done")
		for _, volume := range []string{"disk", "ram"} {
			mountSubPath(pod, volume, "a/folder", "/sub/"+volume+"-folder")
			mountSubPath(pod, volume, "a/file", "/sub/"+volume+"-file")
		}
		pod = s.Start(pod)
		f := s.Filers(&pod)[0]
		folders := []string{"/", "/disk", "/ram", "/dev/shm", "/sub/disk-folder", "/sub/ram-folder"}
		f.Each("listen", "/listening", "/disk/listening")
		f.Do("open", "/sub/disk-file", "rw")
		f.Do("open", "/disk/removed", "rw")
		f.Sh("rm /bin/vi /disk/removed; chmod 700 /bin; echo last words >/dev/termination-log")

		for move, to := range []string{Node2.Name, Node3.Name} {
			for _, folder := range folders {
				f.Do("populate", folder+"/"+to)
			}
			if move > 0 {
				// What the first move brought changes too, and so do the names behind the subPaths.
				f.Sh(`for d in ` + strings.Join(folders, " ") + `; do
					cd $d; mv node2 renamed; rm -r renamed/doomed renamed/deep/er; echo more >>renamed/data; done
					rm /bin/ed; mv /disk/a /disk/b; mv /ram/a /ram/b`)
			}
			before := f.Each("describe", append(folders, "/sub/disk-file", "/sub/ram-file")...)
			require.Contains(t, before["/disk"], "user.note")
			require.NotContains(t, before["/"], `"/bin/vi"`)

			pod = s.Move(pod, to)

			f.AssertTrees(before)
			f.Do("write", "/sub/disk-file", to)
			assert.Equal(t, "last words", f.Sh(`for v in disk ram; do
				test /sub/$v-file -ef /$v/?/file; test /sub/$v-folder -ef /$v/?/folder; done; cat /dev/termination-log`))
		}
		assert.Equal(t, "node2node3", f.Do("cat", "/disk/b/file"))
	})
}

func TestRemovedFilesStayOpenAndShared(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.FilerPod("nameless", "main", "peer")
	mountSubPath(pod, "disk", "folder", "/sub")
	pod = s.Start(pod)
	filers := s.Filers(&pod)
	f, peer := filers[0], filers[1]
	removed := []string{"/removed", "/disk/removed", "/sub/removed", "/disk/replaced", "/disk/gone/removed", "/disk/relinked", "/relinked", "/dev/shm/segment", "/dev/shm/sem.tmp"}
	f.Sh("mkdir /disk/gone /disk/cwd")
	for _, path := range removed {
		f.Do("open", path, "rw")
		f.Do("write", path, "written.", "1024")
	}
	f.Do("open", "/filer")
	f.Do("chdir", "/disk/cwd")
	for _, each := range filers {
		each.Do("open", "/dev/shm/segment", "rw")
		each.Do("map", "/dev/shm/segment", "rw")
	}
	// sem_open maps a temporary file, links it to its name, removes it and closes it.
	f.Do("map", "/dev/shm/sem.tmp", "rw")
	f.Do("close", "/dev/shm/sem.tmp")
	f.Sh(`ln /dev/shm/sem.tmp /dev/shm/sem.name; ln /disk/relinked /disk/folder/kept; ln /relinked /bin/kept
		rm /filer ` + strings.Join(removed, " ") + `; rmdir /disk/gone /disk/cwd; echo new >/disk/replaced; mkdir /disk/cwd`)
	peer.Do("open", "/dev/shm/sem.name", "rw")
	peer.Do("map", "/dev/shm/sem.name", "rw")
	held := append([]string{"/filer"}, removed[:len(removed)-1]...)

	for _, to := range []string{Node2.Name, Node3.Name} {
		trees, open := f.Each("describe", "/", "/disk", "/dev/shm"), f.Each("stat", held...)

		pod = s.Move(pod, to)

		f.AssertTrees(trees)
		assert.Equal(t, open, f.Each("stat", held...))
		assert.Equal(t, "/disk/removed (deleted)", f.Sh(`for fd in /proc/1/fd/*; do readlink $fd || :; done | grep ^/disk/removed`))
		for mine, theirs := range map[string]string{"/dev/shm/segment": "/dev/shm/segment", "/dev/shm/sem.tmp": "/dev/shm/sem.name"} {
			f.Do("poke", mine, to+"\x00")
			assert.Equal(t, to, peer.Do("peek", theirs), mine)
		}
		for path, kept := range map[string]string{"/disk/relinked": "/sub/kept", "/relinked": "/bin/kept"} {
			f.Do("write", path, to)
			assert.True(t, strings.HasSuffix(f.Do("cat", kept), to), path)
		}
	}
}

func TestFileLocksStayHeld(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(fromBothRuntimes(s.FilerPod("locks", "main", "peer")))
	filers := s.Filers(&pod)
	f, peer := filers[0], filers[1]
	var locked []string
	for _, kind := range []string{"flock", "posix", "ofd"} {
		// SQLite both maps and locks the index of its write-ahead log.
		for _, path := range []string{"/" + kind, "/disk/" + kind, "/disk/mapped-" + kind} {
			f.Do("open", path, "rw")
			f.Do("write", path, "x")
			f.Do("lock", path, kind)
			locked = append(locked, path)
		}
		f.Do("map", "/disk/mapped-"+kind, "rw")
		peer.Do("open", "/disk/mapped-"+kind, "rw")
	}
	before := f.Each("locks", locked...)
	require.Equal(t, "POSIX READ 128 EOF, POSIX WRITE 120 120", before["/disk/mapped-posix"])

	for _, to := range []string{Node2.Name, Node3.Name} {
		pod = s.Move(pod, to)

		assert.Equal(t, before, f.Each("locks", locked...))
		for _, kind := range []string{"flock", "posix", "ofd"} {
			_, err := peer.Try("lock", "/disk/mapped-"+kind, kind)
			assert.ErrorContains(t, err, "resource temporarily unavailable", kind)
		}
	}
}

func TestWatchesMove(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(s.FilerPod("watcher", "main"))
	f := s.Filers(&pod)[0]
	folders := []string{"/", "/bin", "/made/deep", "/disk", "/disk/deep", "/ram/deep", "/dev/shm"}
	files := []string{"/bin/busybox", "/made/file", "/disk/deep/file", "/ram/file", "/dev/termination-log"}
	f.Sh("mkdir -p /made/deep /disk/deep /ram/deep; touch /made/file /disk/deep/file /ram/file")
	f.Do("open", "/disk/removed", "rw")
	f.Each("watch", "/disk/removed")
	f.Sh("rm /disk/removed")
	f.Each("watch", folders...)
	f.Each("watch", files...)
	f.Events()

	for _, to := range []string{Node2.Name, Node3.Name} {
		pod = s.Move(pod, to)

		assert.Empty(t, f.Events(), "the move itself is no event")
		f.Sh(`for d in ` + strings.Join(folders, " ") + `; do mkdir $d/` + to + `; done; chmod +r ` + strings.Join(files, " "))
		f.Do("write", "/disk/removed", "x")
		want := []string{"modify /disk/removed"}
		for _, folder := range folders {
			want = append(want, "create "+folder+" "+to)
		}
		for _, file := range files {
			want = append(want, "attrib "+file)
		}
		assert.Subset(t, f.Events(), want)
	}

	f.Sh("touch /disk/unread")
	m := s.FailedWith(s.Begin(Live(pod, Node1.Name)), v1alpha1.ReasonUnsupportedFile)
	assert.Contains(t, m.Status.Message, "has unread inotify events")
	s.Kubectl("annotate", "pod", pod.Name, allow.Annotation+"="+string(allow.LostEvents))
	pod = s.Move(pod, Node1.Name)
	assert.Equal(t, []string{"overflow"}, f.Events(), "a watcher is told that it has lost events")
}

func TestAWatchForReadsIsRefusedBeforeItCanNoticeAnything(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	s.Publish("first")
	pod := s.FilerPod("wary", "main")
	mountSettings(pod)
	pod = s.Start(pod)
	f := s.Filers(&pod)[0]
	f.Sh("mkdir /outbox /disk/outbox; echo x >/outbox/file; echo x >/disk/outbox/file")
	f.Do("open", "/outbox/file", "rw")
	f.Do("watch", "/outbox", "reads", "linked")
	f.Do("watch", "/disk/outbox", "reads")
	f.Do("watch", "/config/key", "linked")
	masks := func() string { return s.Shell(pod, "main", `grep -ho ' mask:[0-9a-f]*' /proc/1/fdinfo/* | sort`) }
	before := masks()
	require.Contains(t, before, "mask:4000")

	noticedInARefusal := func() []string {
		m := s.FailedWith(s.Begin(Live(pod, Node2.Name)), v1alpha1.ReasonUnsupportedFile)
		assert.Contains(t, m.Status.Message, string(allow.ReadEvents))
		return f.Events()
	}
	// The kubelet lists an emptyDir's folders to measure it, but at most once a minute.
	if len(noticedInARefusal()) > 0 {
		assert.Empty(t, noticedInARefusal())
	}

	// This program reads its events only when asked.
	s.Kubectl("annotate", "pod", pod.Name, allow.Annotation+"="+string(allow.ReadEvents+","+allow.LostEvents))
	pod = s.Move(pod, Node2.Name)
	assert.Equal(t, before, masks())
}

func TestFilesInMemoryCountAgainstTheirPod(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(s.FilerPod("charged", "main"))
	f := s.Filers(&pod)[0]
	f.Sh("for d in /ram /dev/shm; do head -c 16777216 /dev/urandom >$d/file; done")

	pod = s.Move(pod, Node2.Name)

	shmem, err := strconv.Atoi(On(t, Node2, `find /sys/fs/cgroup -path "*/pod$1/memory.stat" -exec cat {} + |
		awk '$1 == "shmem" || $1 == "total_shmem" { bytes = $2 } END { print bytes }'`, string(pod.UID)))
	require.NoError(t, err)
	assert.InDelta(t, 32<<20, shmem, 2<<20)
}
