package budget

import (
	"errors"

	"drover.dev/drover/api/v1alpha1"
)

// Gauge measures what a node can give before its kubelet would evict pods. A figure may be negative.
type Gauge interface {
	// Disks is called for each read of a stream.
	Disks() (Disks, error)
	Memory() (int64, error)
}

// Disk is what one file system has to spare.
type Disk struct {
	Device        uint64
	Bytes, Inodes int64
}

// Disks are those that an attempt writes to. They may be one and the same.
type Disks struct {
	Staging Disk
	// Volumes has the emptyDirs, and Roots the containers' changes to their images.
	Volumes, Roots Disk
}

// forFiles is where a pod's files are expected. Which disk they go to shows only as they arrive.
func (d Disks) forFiles() Disk {
	if d.Roots.Bytes > d.Volumes.Bytes {
		return d.Roots
	}
	return d.Volumes
}

// Need is what an attempt expects to take of a node, in bytes.
type Need struct {
	// Staged goes into its folder, and Placed to the node's other folders.
	Staged, Placed int64
	Memory         int64
	// Lasting is for a standby. Nobody waits for its end, and its files are rewritten for as long as it lasts.
	Lasting bool
}

func (n *Need) add(other Need) {
	n.Staged, n.Placed, n.Memory = n.Staged+other.Staged, n.Placed+other.Placed, n.Memory+other.Memory
}

// on is the part of the need that falls to one disk.
func (n Need) on(disk Disk, of Disks) (bytes int64) {
	if disk.Device == of.Staging.Device {
		bytes += n.Staged
	}
	if disk.Device == of.forFiles().Device {
		bytes += n.Placed
	}
	return bytes
}

// lack returns why the node has no room for need, or nil. passes means that other attempts are the cause. It is called with b.mu held.
func (b *Budget) lack(need Need) (passes bool, lack error) {
	disks, err := b.gauge.Disks()
	if err != nil {
		return false, err
	}
	memory, err := b.gauge.Memory()
	if err != nil {
		return false, err
	}
	// What others have written shows in the gauge, and what they staged comes back.
	var coming, returning, staying Need
	for other := range b.shares {
		staged, _ := diskUsage(other.dir) // It may not exist yet.
		rest := Need{Staged: max(other.need.Staged-staged, 0), Placed: max(other.need.Placed-other.placed.Load(), 0), Memory: other.need.Memory}
		if coming.add(rest); other.need.Lasting {
			staying.add(rest)
		} else {
			returning.Staged += staged
		}
	}
	type balance struct {
		of                           string
		need, spare, coming, returns int64
	}
	balances := []balance{{"memory", need.Memory, memory, coming.Memory, -staying.Memory}}
	for _, disk := range []Disk{disks.Staging, disks.forFiles()} {
		balances = append(balances, balance{"disk", need.on(disk, disks), disk.Bytes, coming.on(disk, disks), returning.on(disk, disks) - staying.on(disk, disks)})
	}
	for _, each := range balances {
		if each.need == 0 || each.need <= each.spare-each.coming {
			continue
		}
		lack = v1alpha1.Problemf(v1alpha1.ReasonInsufficientSpace, "the pod needs %s of %s, and %s has %s above its kubelet's eviction threshold, of which other migrations need %s",
			size(each.need), each.of, b.node, size(each.spare), size(each.coming))
		if each.need > each.spare+each.returns {
			return false, lack
		}
	}
	return true, lack
}

// Room returns the disk and the memory that a pod can count on if it waits its turn.
func (b *Budget) Room() (disk, memory int64, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	disks, diskErr := b.gauge.Disks()
	disk = disks.Staging.Bytes
	for share := range b.shares {
		if staged, _ := diskUsage(share.dir); !share.need.Lasting {
			disk += staged
		}
	}
	memory, err = b.gauge.Memory()
	return max(disk, 0), max(memory, 0), errors.Join(diskErr, err)
}

// keepClear fails if writing that much more could bring a disk to its threshold.
func (b *Budget) keepClear(staged, placed int64) error {
	disks, err := b.gauge.Disks()
	if err != nil {
		return err
	}
	written := []Disk{disks.Staging}
	if placed > 0 {
		written = []Disk{disks.Volumes, disks.Roots}
	}
	for _, disk := range written {
		lacking := "inodes"
		if disk.Bytes < staged+placed {
			lacking = "space"
		} else if disk.Inodes > 0 {
			continue
		}
		return v1alpha1.Problemf(v1alpha1.ReasonInsufficientSpace, "a disk of %s has no more %s above its kubelet's eviction threshold", b.node, lacking)
	}
	return nil
}
