package files

import (
	"flag"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

var seeds = flag.Uint64("seeds", 8, "how many seeds each property test runs")

// Little-endian attribute values: CAP_NET_BIND_SERVICE, and an ACL for user 7.
const (
	fileCapability = "\x01\x00\x00\x02\x00\x04\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	accessList     = "\x02\x00\x00\x00" + "\x01\x00\x07\x00\xff\xff\xff\xff" + "\x02\x00\x05\x00\x07\x00\x00\x00" +
		"\x04\x00\x05\x00\xff\xff\xff\xff" + "\x10\x00\x07\x00\xff\xff\xff\xff" + "\x20\x00\x04\x00\xff\xff\xff\xff"
)

// program changes a tree at random. It draws on few names so that they collide,
// and many of its attempts fail, which is fine.
type program struct {
	*rand.Rand
	root string
	// plain keeps to what an image is compared on after a copy-up by the kernel,
	// which breaks hard links and may fill holes.
	plain bool
}

func newProgram(root string, seed, stream uint64) *program {
	return &program{Rand: rand.New(rand.NewPCG(seed, stream)), root: root}
}

func pick[T any](p *program, from ...T) T { return from[p.IntN(len(from))] }

func (p *program) run(steps int) {
	for range steps {
		_ = p.step()
	}
}

func (p *program) step() error {
	var all, dirs, regular []string
	_ = filepath.WalkDir(p.root, func(path string, d fs.DirEntry, _ error) error {
		all = append(all, path)
		if d.IsDir() {
			dirs = append(dirs, path)
		} else if d.Type().IsRegular() {
			regular = append(regular, path)
		}
		return nil
	})
	fresh := pick(p, dirs...) + "/" + pick(p, "a", "b", "c", "d", "e f\n", "\xff\xfe")
	existing, other := pick(p, all...), pick(p, all...)
	switch choice := p.IntN(22); {
	case choice < 3:
		return os.Mkdir(fresh, 0o755)
	case choice < 6:
		return p.write(fresh, os.O_CREATE|os.O_EXCL)
	case choice < 9 && len(regular) > 0:
		return p.write(pick(p, regular...), 0)
	case choice < 10:
		return os.Symlink(pick(p, "nowhere", "../missing", "\xfd"), fresh)
	case choice < 11:
		return unix.Mknod(fresh, pick[uint32](p, unix.S_IFIFO, unix.S_IFSOCK)|0o640, 0)
	case choice < 15:
		return p.changeMetadata(existing)
	case existing == p.root:
		return nil
	case choice < 17 && !p.plain:
		return os.Link(existing, fresh)
	case choice < 19:
		return unix.Rename(existing, fresh)
	case choice < 20 && other != p.root:
		return unix.Renameat2(unix.AT_FDCWD, existing, unix.AT_FDCWD, other, unix.RENAME_EXCHANGE)
	case choice < 21 && !p.plain:
		_ = os.RemoveAll(existing)
		return os.Mkdir(existing, 0o750)
	case !p.plain:
		return os.RemoveAll(existing)
	}
	return nil
}

func (p *program) write(path string, flags int) error {
	f, err := os.OpenFile(path, os.O_WRONLY|flags, 0o644)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	offset, length := p.Int64N(pick[int64](p, 1, 5000, 4*blockSize)), 1+p.Int64N(pick[int64](p, 100, 2*blockSize))
	switch choice := p.IntN(5); {
	case p.plain:
		offset = 0
	case choice == 0:
		return f.Truncate(offset)
	case choice == 1:
		return unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)
	}
	_, err = f.WriteAt(noise(p.Uint64(), int(length)), offset)
	return err
}

func (p *program) changeMetadata(path string) error {
	attr := pick(p, xattr{"user.a", fmt.Sprint(p.Int())}, xattr{"trusted.\xff", ""},
		xattr{"security.capability", fileCapability},
		xattr{"system.posix_acl_access", accessList}, xattr{"system.posix_acl_default", accessList})
	switch p.IntN(6) {
	case 0:
		return os.Lchown(path, p.IntN(3), p.IntN(3))
	case 1:
		return unix.Chmod(path, p.Uint32N(0o10000)) // every symbolic link dangles
	case 2:
		when := unix.NsecToTimespec(p.Int64N(2e18))
		return unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW)
	case 3:
		return unix.Lremovexattr(path, attr.Name)
	default:
		return unix.Lsetxattr(path, attr.Name, []byte(attr.Value), 0)
	}
}

func noise(seed uint64, length int) []byte {
	data := make([]byte, length)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(data)
	return data
}

// migrate moves a tree that p changes between the passes and during them.
func migrate(t *testing.T, p *program, from Tree, to string) {
	m := newMove(t, from, to)
	for range 3 {
		p.run(25)
		if p.IntN(4) == 0 {
			settle(t)
		}
		m.pass(PassOptions{})

		var running sync.WaitGroup
		done := make(chan struct{})
		running.Go(func() {
			defer close(done)
			p.run(25)
		})
		t.Cleanup(running.Wait)
		for busy := true; busy; {
			select {
			case <-done:
				busy = false
			default:
				m.pass(PassOptions{})
			}
		}
	}
	p.run(p.IntN(20))
	m.finish()
	require.Zero(t, m.finish().Entries, "nothing changed since the last pass")
	require.NoError(t, m.receiver.Close())
}

// settle waits until the next pass trusts the times of all changes so far.
func settle(t testing.TB) {
	changed := nanoseconds(time.Now().UnixNano() | 1)
	require.Eventually(t, func() bool { return changed.settledBefore(Now()) }, time.Minute, time.Millisecond)
}

func forEachSeed(t *testing.T, name string, test func(t *testing.T, seed uint64)) {
	for seed := range *seeds {
		t.Run(fmt.Sprintf("%s-%d", name, seed), func(t *testing.T) {
			t.Parallel()
			test(t, seed)
		})
	}
}

func TestChangingVolumeArrivesExactly(t *testing.T) {
	for name, volume := range map[string]func(testing.TB) string{"disk": testing.TB.TempDir, "memory": tmpfs} {
		forEachSeed(t, name, func(t *testing.T, seed uint64) {
			from, to := volume(t), volume(t)
			newProgram(to, seed, 1).run(20) // whatever the target held must go
			p := newProgram(from, seed, 2)
			p.run(60)
			migrate(t, p, Tree{Root: from}, to)
		})
	}
}

const (
	plainOverlay = "redirect_dir=off,metacopy=off"
	fullOverlay  = "redirect_dir=on,metacopy=on"
)

func TestChangingOverlayArrivesExactlyTwice(t *testing.T) {
	for name, options := range map[string][3]string{
		"plain": {plainOverlay, plainOverlay, plainOverlay},
		"full":  {fullOverlay, fullOverlay, fullOverlay},
		"mixed": {fullOverlay, plainOverlay, fullOverlay},
	} {
		forEachSeed(t, name, func(t *testing.T, seed uint64) {
			image := t.TempDir()
			builder := newProgram(image, seed, 1)
			builder.plain = true
			builder.run(120)
			before := describe(t, image)

			from := container(t, image, options[0])
			for hop, next := range options[1:] {
				to := container(t, image, next)
				migrate(t, newProgram(from.Root, seed, uint64(2+hop)), from, to.Root)
				from = to
			}
			require.Equal(t, before, describe(t, image))
		})
	}
}
